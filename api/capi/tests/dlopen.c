/* Uses libdat2 as an MPI library does: loaded privately, and called through the table that its handles point to.
 *
 *   dlopen ADAPTER
 */
#define _GNU_SOURCE
#include <assert.h>
#include <dlfcn.h>

#include <dat2/udat.h>

#include <dat2/dat_registry.h>

int main(int argc, char **argv) {
    assert(argc == 2);
    for (int round = 0; round < 2; round++) {
        void *library = dlopen("libdat2.so.2", RTLD_NOW | RTLD_LOCAL);
        assert(library);
        assert(!dlsym(RTLD_DEFAULT, "dat_ia_openv"));
        DAT_IA_OPENV_FUNC open_ia = dlvsym(library, "dat_ia_openv", "DAT_2.0");
        DAT_IA_CLOSE_FUNC close_ia = dlsym(library, "dat_ia_close");
        DAT_RETURN (*object_of)(DAT_IA_HANDLE, DAT_IA_HANDLE *) = dlsym(library, "dats_get_ia_handle");
        DAT_HANDLE async = NULL, handle, ia, evd;
        DAT_EVD_PARAM param;
        DAT_EVENT event = {.event_number = DAT_SOFTWARE_EVENT, .event_data.software_event_data.pointer = argv}, got;

        assert(open_ia(argv[1], 8, &async, &handle, 2, 0, DAT_FALSE) == DAT_SUCCESS);
        assert(object_of(handle, &ia) == DAT_SUCCESS);
        assert(DAT_EVD_CREATE(ia, 4, NULL, DAT_EVD_SOFTWARE_FLAG | DAT_EVD_DTO_FLAG, &evd) == DAT_SUCCESS);
        assert(DAT_EVD_QUERY(evd, DAT_EVD_FIELD_ALL, &param) == DAT_SUCCESS && param.ia_handle == handle);
        assert(DAT_EVD_POST_SE(evd, &event) == DAT_SUCCESS);
        assert(DAT_EVD_DEQUEUE(evd, &got) == DAT_SUCCESS && got.event_data.software_event_data.pointer == argv);
        assert(close_ia(handle, DAT_CLOSE_ABRUPT_FLAG) == DAT_SUCCESS);
        assert(dlclose(library) == 0);
    }
    printf("pass dlopen on %s\n", argv[1]);
}
