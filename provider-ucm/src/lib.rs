//! A DAT provider on verbs that connects through datagrams.
