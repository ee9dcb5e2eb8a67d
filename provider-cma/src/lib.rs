//! A DAT provider that connects through rdma_cm.
