/* Stable Rust cannot define a variadic function. */
#include <stdarg.h>

unsigned udapl_extension_op(void *handle, int operation, va_list arguments);

unsigned dat_extension_op(void *handle, int operation, ...) {
    va_list arguments;
    va_start(arguments, operation);
    unsigned code = udapl_extension_op(handle, operation, arguments);
    va_end(arguments);
    return code;
}
