/* The calls that take no handle, and the log. */
#include "check.h"

#include <sys/mman.h>

/* A file in memory, by a name that opens it. */
static int scratch_file(const char *text, char *path) {
    int file = memfd_create("scratch", 0);
    CHECK(file >= 0 && write(file, text, strlen(text)) == (ssize_t)strlen(text));
    sprintf(path, "/proc/self/fd/%d", file);
    return file;
}

static void configure(const char *text) {
    char path[32];
    scratch_file(text, path);
    setenv("DAT_OVERRIDE", path, 1);
}

static DAT_RETURN try_open(char *name, unsigned major, unsigned minor) {
    DAT_EVD_HANDLE async = DAT_HANDLE_NULL;
    DAT_IA_HANDLE ia;
    DAT_RETURN code = dat_ia_openv(name, 8, &async, &ia, major, minor, DAT_FALSE);
    return code == DAT_SUCCESS ? dat_ia_close(ia, DAT_CLOSE_GRACEFUL_FLAG) : code;
}

CASE(registry_names_codes) {
    const char *type, *subtype;
    OK(dat_strerror(DAT_CLASS_ERROR | DAT_INVALID_STATE | DAT_INVALID_STATE_PZ_IN_USE, &type, &subtype));
    CHECK(strcmp(type, "DAT_INVALID_STATE") == 0 && strcmp(subtype, "DAT_INVALID_STATE_PZ_IN_USE") == 0);
    OK(dat_strerror(DAT_SUCCESS, &type, &subtype));
    CHECK(strcmp(type, "DAT_SUCCESS") == 0 && strcmp(subtype, "") == 0);
    OK(dat_strerror(DAT_QUEUE_EMPTY, &type, NULL));
    CHECK(strcmp(type, "DAT_QUEUE_EMPTY") == 0);
    type = subtype = NULL;
    FAILS(DAT_INVALID_PARAMETER, dat_strerror(0x0777ffff, &type, &subtype));
    CHECK(type && subtype);
}

CASE(registry_lists_distinct_entries_in_order) {
    DAT_PROVIDER_INFO found[3], *list[] = {found, found + 1, found + 2};
    DAT_HA_RELATIONSHIP related;
    DAT_COUNT count;
    configure("first u2.0 nonthreadsafe default libabsent.so dapl.2.0 \"\" \"\"\n"
              "first u2.0 nonthreadsafe default builtin:shm udapl.1.0 \"\" \"\"\n"
              "second u2.0 threadsafe default libabsent.so dapl.2.0 \"\" \"\"\n");
    FAILS_WITH(DAT_INVALID_PARAMETER, DAT_INVALID_ARG1, dat_registry_list_providers(0, &count, NULL));
    CHECK(count == 2);
    OK(dat_registry_list_providers(3, &count, list));
    CHECK(count == 2 && strcmp(found[0].ia_name, "first") == 0 && strcmp(found[1].ia_name, "second") == 0);
    CHECK(found[0].dapl_version_major == 2 && !found[0].is_thread_safe && found[1].is_thread_safe);
    OK(dat_registry_list_providers(1, &count, list));
    CHECK(count == 1);
    list[1] = NULL;
    FAILS_WITH(DAT_INVALID_PARAMETER, DAT_INVALID_ARG3, dat_registry_list_providers(3, &count, list));
    OK(try_open("first", 2, 0));
    FAILS_WITH(DAT_PROVIDER_NOT_FOUND, DAT_NO_SUBTYPE, try_open("second", 2, 0));
    FAILS_WITH(DAT_PROVIDER_NOT_FOUND, DAT_MAJOR_NOT_FOUND, try_open("first", 1, 2));
    FAILS_WITH(DAT_INVALID_PARAMETER, DAT_INVALID_ARG1, try_open(NULL, 2, 0));
    OK(dat_registry_providers_related("first", "second", &related));
    CHECK(related == DAT_HA_FALSE);
    FAILS(DAT_PROVIDER_NOT_FOUND, dat_registry_providers_related("first", "third", &related));
}

CASE(registry_gives_each_failed_open_the_code_of_its_cause) {
    const struct {
        const char *entry;
        DAT_RETURN code;
    } causes[] = {
        {"other u2.0 threadsafe default builtin:shm x.1.0 \"\" \"\"", DAT_PROVIDER_NOT_FOUND | DAT_NAME_NOT_REGISTERED},
        {"it u1.2 threadsafe default builtin:shm x.1.0 \"\" \"\"", DAT_PROVIDER_NOT_FOUND | DAT_MAJOR_NOT_FOUND},
        {"it k2.0 threadsafe default builtin:shm x.1.0 \"\" \"\"", DAT_PROVIDER_NOT_FOUND | DAT_MAJOR_NOT_FOUND},
        {"it u2.1 threadsafe default builtin:shm x.1.0 \"\" \"\"", DAT_PROVIDER_NOT_FOUND | DAT_MINOR_NOT_FOUND},
        {"it u2.0 threadsafe nondefault builtin:shm x.1.0 \"\" \"\"", DAT_PROVIDER_NOT_FOUND},
        {"it u2.0 threadsafe default builtin:none x.1.0 \"\" \"\"", DAT_PROVIDER_NOT_FOUND},
        {"it u2.0 threadsafe default libnone.so x.1.0 \"\" \"\"", DAT_PROVIDER_NOT_FOUND},
        {"it u2.0 threadsafe default libc.so.6 x.1.0 \"\" \"\"", DAT_PROVIDER_NOT_FOUND},
        {"it u2.0 threadsafe default libdaplomcm.so.2 x.1.0 \"\" \"\"", DAT_MODEL_NOT_SUPPORTED},
        {"it u2.0 threadsafe default builtin:openib x.1.0 \"none0 1\" \"\"", DAT_INVALID_ADDRESS | DAT_INVALID_ADDRESS_UNREACHABLE},
        {"it u2.0 threadsafe default builtin:shm x.1.0 \"any\" \"\"", DAT_INVALID_ADDRESS | DAT_INVALID_ADDRESS_MALFORMED},
        {"it u2.0", DAT_INVALID_PARAMETER},
        {"it u1.2 threadsafe default builtin:shm x.1.0 \"\" \"\"\n"
         "it u2.0 threadsafe default libdaplomcm.so.2 x.1.0 \"\" \"\"", DAT_MODEL_NOT_SUPPORTED},
    };
    for (size_t i = 0; i < sizeof causes / sizeof *causes; i++) {
        configure(causes[i].entry);
        check_code(__FILE__, __LINE__, causes[i].entry, try_open("it", 2, 0), DAT_CLASS_ERROR | causes[i].code, ~0u);
    }
    setenv("DAT_OVERRIDE", "/", 1);
    FAILS_WITH(DAT_INVALID_PARAMETER, DAT_NO_SUBTYPE, try_open("it", 2, 0));
}

CASE(registry_lists_the_adapters_of_one_host_last) {
    DAT_COUNT count;
    unsetenv("DAT_OVERRIDE");
    dat_registry_list_providers(0, &count, NULL);
    DAT_PROVIDER_INFO *found = calloc(count, sizeof *found), **list = calloc(count, sizeof *list);
    for (int i = 0; i < count; i++) list[i] = &found[i];
    OK(dat_registry_list_providers(count, &count, list));
    CHECK(count >= 2 && strcmp(found[count - 2].ia_name, "shm") == 0 && strcmp(found[count - 1].ia_name, "tcp") == 0);
    for (int i = 0; i < count; i++) CHECK(strcmp(found[i].ia_name, "mock") != 0);
}

static DAT_PROVIDER own_table;
static DAT_PROVIDER *own_ia = &own_table;

static DAT_RETURN own_open(const DAT_NAME_PTR name, DAT_COUNT length, DAT_EVD_HANDLE *async, DAT_IA_HANDLE *ia) {
    CHECK(strcmp(name, "own") == 0 && length == 8 && *async == NULL);
    *ia = &own_ia;
    return DAT_SUCCESS;
}

static DAT_RETURN own_close(DAT_IA_HANDLE ia, DAT_CLOSE_FLAGS flags) { return ia == &own_ia && !flags ? DAT_SUCCESS : DAT_ABORT; }
static DAT_RETURN own_pz_create(DAT_IA_HANDLE ia, DAT_PZ_HANDLE *pz) { return *pz = ia, DAT_SUCCESS; }

CASE(registry_serves_a_table_that_the_program_adds) {
    DAT_PROVIDER_INFO info = {"own", 2, 0, DAT_FALSE};
    DAT_HANDLE async = NULL, ia, pz;
    own_table = (DAT_PROVIDER){"own", .ia_open_func = own_open, .ia_close_func = own_close, .pz_create_func = own_pz_create};
    OK(dat_registry_add_provider(&own_table, &info));
    FAILS(DAT_PROVIDER_ALREADY_REGISTERED, dat_registry_add_provider(&own_table, &info));
    OK(dat_ia_open("own", 8, &async, &ia));
    OK(dat_pz_create(ia, &pz));
    CHECK(pz == &own_ia);
    FAILS(DAT_NOT_IMPLEMENTED, dat_pz_free(pz));
    FAILS(DAT_PROVIDER_IN_USE, dat_registry_remove_provider(&own_table, &info));
    OK(dat_ia_close(ia, DAT_CLOSE_ABRUPT_FLAG));
    FAILS(DAT_INVALID_HANDLE, dat_ia_close(ia, DAT_CLOSE_ABRUPT_FLAG));
    OK(dat_registry_remove_provider(&own_table, &info));
    FAILS(DAT_PROVIDER_NOT_FOUND, try_open("own", 2, 0));
}

/* What the library prints while two calls fail and a setting is out of range. */
static const char *output_of_failures(void) {
    static char text[4096];
    char path[32];
    int file = scratch_file("", path), output = dup(1);
    setenv("UDAPL_DEAD_PEER_MS", "1", 1);
    CHECK(dup2(file, 1) == 1 && dup2(file, 2) == 2);
    try_open("no-such-adapter", 2, 0);
    struct adapter adapter = open_adapter();
    dat_ep_post_send(new_side(&adapter).ep, 0, NULL, COOKIE(0), 0);
    fflush(stdout);
    CHECK(dup2(output, 1) == 1 && pread(file, text, sizeof text - 1, 0) >= 0);
    return text;
}

CASE(log_is_silent_unless_asked_for) {
    unsetenv("DAPL_DBG_TYPE");
    CHECK(strlen(output_of_failures()) == 0);
}

CASE(log_gives_the_cause_behind_a_code) {
    setenv("DAPL_DBG_TYPE", "0x3", 1);
    const char *text = output_of_failures();
    CHECK(strstr(text, "dat_ia_open: DAT_PROVIDER_NOT_FOUND DAT_NAME_NOT_REGISTERED: no adapter is named `no-such-adapter`"));
    CHECK(strstr(text, "dat_ep_post_send: DAT_INVALID_STATE DAT_INVALID_STATE_EP_UNCONNECTED: cannot"));
    CHECK(strstr(text, "UDAPL_DEAD_PEER_MS=1 is outside"));
}
