//! An ordinary tonic service, which knows nothing of udapl.

use prost::bytes::Bytes;
use tonic::{Request, Response, Status};

include!(concat!(env!("OUT_DIR"), "/example.Echo.rs"));

#[derive(Clone, PartialEq, prost::Message)]
pub struct Payload {
    #[prost(bytes = "bytes", tag = "1")]
    pub bytes: Bytes,
}

pub struct Service;

#[tonic::async_trait]
impl echo_server::Echo for Service {
    async fn echo(&self, request: Request<Payload>) -> Result<Response<Payload>, Status> {
        Ok(Response::new(request.into_inner()))
    }
}
