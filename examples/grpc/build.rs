//! Generates the service's client and server. Describing it here, and not in a `.proto` file, spares installing protoc.

use tonic_build::manual::{Builder, Method, Service};

fn main() {
    let method = Method::builder()
        .name("echo")
        .route_name("Echo")
        .input_type("crate::Payload")
        .output_type("crate::Payload")
        .codec_path("tonic_prost::ProstCodec");
    Builder::new().compile(&[Service::builder().name("Echo").package("example").method(method.build()).build()]);
}
