//! The DAT (uDAPL) RDMA framework: open an adapter by name.

pub mod conf;
