//! A DAT provider over shared memory.
