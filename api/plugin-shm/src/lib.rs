//! The shared-memory provider as a library that any `libdat2` can load.

udapl_plugin::export_provider!(provider_shm::open);
udapl_plugin::private_heap!();
