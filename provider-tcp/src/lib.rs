//! A DAT provider over TCP.
