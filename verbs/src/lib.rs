//! The data path of the DAT providers that run on libibverbs.
