//! Compares the declarations with the system's header (Debian: librdmacm-dev).

use std::fmt::Write;
use std::mem::offset_of;
use std::process::Command;

use rdma_cm_sys::*;

#[test]
fn layouts_and_constants_match_the_header() {
    let mut source = String::from("#include <stddef.h>\n#include <rdma/rdma_cma.h>\n");
    let mut check = |c: String, rust: usize| writeln!(source, "_Static_assert({c} == {rust}, \"{c}\");").unwrap();
    macro_rules! layout {
        ($name:ident: $($field:ident)*) => {
            check(format!("sizeof(struct {})", stringify!($name)), size_of::<$name>());
            $(check(format!("offsetof(struct {}, {})", stringify!($name), stringify!($field)), offset_of!($name, $field));)*
        };
    }
    macro_rules! constants {
        ($($name:ident)*) => { $(check(stringify!($name).into(), $name as usize);)* };
    }
    layout!(rdma_event_channel: fd);
    layout!(rdma_ib_addr: sgid dgid pkey);
    layout!(rdma_addr: src_storage dst_storage addr);
    layout!(rdma_route: addr path_rec num_paths);
    layout!(rdma_cm_id: verbs channel context qp route ps port_num event send_cq_channel send_cq recv_cq_channel recv_cq
        srq pd qp_type);
    layout!(rdma_conn_param: private_data private_data_len responder_resources initiator_depth flow_control retry_count
        rnr_retry_count srq qp_num);
    layout!(rdma_ud_param: private_data private_data_len ah_attr qp_num qkey);
    layout!(rdma_cm_event: id listen_id event status param);
    constants!(RDMA_CM_EVENT_ADDR_RESOLVED RDMA_CM_EVENT_ADDR_ERROR RDMA_CM_EVENT_ROUTE_RESOLVED RDMA_CM_EVENT_ROUTE_ERROR
        RDMA_CM_EVENT_CONNECT_REQUEST RDMA_CM_EVENT_CONNECT_RESPONSE RDMA_CM_EVENT_CONNECT_ERROR RDMA_CM_EVENT_UNREACHABLE
        RDMA_CM_EVENT_REJECTED RDMA_CM_EVENT_ESTABLISHED RDMA_CM_EVENT_DISCONNECTED RDMA_CM_EVENT_DEVICE_REMOVAL
        RDMA_CM_EVENT_ADDR_CHANGE RDMA_CM_EVENT_TIMEWAIT_EXIT RDMA_PS_TCP RDMA_OPTION_ID RDMA_OPTION_ID_TOS
        RDMA_OPTION_ID_REUSEADDR);

    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("layout.c");
    std::fs::write(&file, source).unwrap();
    // A cross-build names its own.
    let compiler = Command::new(std::env::var_os("HEADER_CHECK_CC").unwrap_or("cc".into()))
        .arg("-fsyntax-only")
        .arg(&file)
        .output()
        .expect("a C compiler");
    assert!(compiler.status.success(), "{}", String::from_utf8_lossy(&compiler.stderr));
}

#[test]
fn the_library_leaves_the_process_with_its_last_user() {
    let (first, second) = (Library::load().unwrap(), Library::load().unwrap());
    assert!(!first.unload());
    assert!(second.unload());
}
