//! What an RDMA card does, in software.
