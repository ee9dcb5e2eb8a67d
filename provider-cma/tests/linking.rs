//! A program that uses the provider must start on a host without the RDMA libraries.

use std::process::Command;

#[test]
fn neither_rdma_library_is_linked() {
    // Referring to the provider keeps all its code in this program.
    std::hint::black_box(udapl_provider_cma::open as dat_core::provider::OpenFn);
    let readelf = Command::new("readelf").arg("-d").arg(std::env::current_exe().unwrap()).output().expect("readelf");
    let needed = String::from_utf8_lossy(&readelf.stdout);
    assert!(needed.contains("libc.so"), "readelf listed no library:\n{needed}");
    assert!(!needed.contains("libibverbs") && !needed.contains("librdmacm"), "{needed}");
}
