/* Runs each case in a process of its own, on a thread with a 64 KiB stack.
 *
 *   cases ADAPTER [PATTERN...]
 */
#include "check.h"

#include <fnmatch.h>
#include <limits.h>
#include <pthread.h>
#include <sys/wait.h>

enum { MAX_CASES = 128, SKIPPED = 77, SECONDS_PER_CASE = 90, STACK = 64 * 1024 };

static struct test {
    const char *name;
    void (*body)(void);
} cases[MAX_CASES];
static int case_count;
static const char *running;

char *adapter_name;

void add_case(const char *name, void (*body)(void)) {
    if (case_count == MAX_CASES) abort();
    cases[case_count++] = (struct test){name, body};
}

void fail(const char *file, int line, const char *what, const char *detail) {
    printf("%s:%d: %s %s\n", file, line, what, detail);
    _exit(1);
}

void skip(const char *reason) {
    printf("skip %s: %s lacks %s\n", running, adapter_name, reason);
    _exit(SKIPPED);
}

void check_code(const char *file, int line, const char *call, DAT_RETURN code, DAT_RETURN expected, DAT_RETURN mask) {
    const char *type, *subtype;
    char detail[200];
    if ((code & mask) == expected) return;
    dat_strerror(code, &type, &subtype);
    snprintf(detail, sizeof detail, "gave %#x (%s %s), not %#x", code, type, subtype, expected);
    fail(file, line, call, detail);
}

DAT_EVENT next_event(const char *file, int line, DAT_EVD_HANDLE evd, unsigned number) {
    DAT_EVENT event;
    DAT_COUNT more;
    char detail[80];
    check_code(file, line, "dat_evd_wait", dat_evd_wait(evd, TIME_LIMIT, 1, &event, &more), DAT_SUCCESS, ~0u);
    snprintf(detail, sizeof detail, "%#x, not %#x", event.event_number, number);
    if (event.event_number != number) fail(file, line, "the event is", detail);
    if (event.evd_handle != evd) fail(file, line, "the event names another EVD", "");
    return event;
}

DAT_EVENT next_completion(const char *file, int line, DAT_EVD_HANDLE evd, unsigned number, uint64_t cookie,
                          unsigned status) {
    DAT_EVENT event = next_event(file, line, evd, number);
    DAT_DTO_COMPLETION_EVENT_DATA *done = &event.event_data.dto_completion_event_data;
    char detail[80];
    snprintf(detail, sizeof detail, "cookie %lu and status %d", done->user_cookie.as_64, done->status);
    if (done->user_cookie.as_64 != cookie || done->status != status) fail(file, line, "the completion has", detail);
    return event;
}

static void *run_body(void *test) {
    ((struct test *)test)->body();
    return NULL;
}

static int run(struct test *test) {
    int status;
    pid_t child = fork();
    CHECK(child >= 0);
    if (child == 0) {
        pthread_attr_t small;
        pthread_t thread;
        running = test->name;
        alarm(SECONDS_PER_CASE);
        pthread_attr_init(&small);
        CHECK(pthread_attr_setstacksize(&small, STACK < PTHREAD_STACK_MIN ? PTHREAD_STACK_MIN : STACK) == 0);
        CHECK(pthread_create(&thread, &small, run_body, test) == 0);
        pthread_join(thread, NULL);
        exit(0);
    }
    CHECK(waitpid(child, &status, 0) == child);
    return status;
}

int main(int argc, char **argv) {
    int passed = 0, failed = 0, skipped = 0;
    if (argc < 2) return fprintf(stderr, "usage: %s ADAPTER [PATTERN...]\n", argv[0]), 2;
    adapter_name = argv[1];
    setvbuf(stdout, NULL, _IOLBF, 0);
    for (struct test *test = cases; test < cases + case_count; test++) {
        int wanted = argc == 2;
        for (int i = 2; i < argc; i++) wanted |= fnmatch(argv[i], test->name, FNM_EXTMATCH) == 0;
        if (!wanted) continue;
        int status = run(test);
        if (status == 0) {
            passed++;
        } else if (WIFEXITED(status) && WEXITSTATUS(status) == SKIPPED) {
            skipped++;
        } else {
            failed++;
            printf("FAIL %s on %s %s\n", test->name, adapter_name, WIFSIGNALED(status) ? strsignal(WTERMSIG(status)) : "");
        }
    }
    printf("%d passed, %d failed, %d skipped\n", passed, failed, skipped);
    return failed > 0 || passed == 0;
}
