//! Serves and calls it by name. Only the listener and the connector are udapl's.

use hyper_util::rt::TokioIo;
use tonic::transport::{Endpoint, Server};
use udapl::task::{ByteStream, StreamListener};
use udapl_grpc_example::echo_client::EchoClient;
use udapl_grpc_example::echo_server::EchoServer;
use udapl_grpc_example::{Payload, Service};

type Outcome = Result<(), Box<dyn std::error::Error>>;

async fn serve(name: &str) -> Outcome {
    let listener = StreamListener::bind(name).await?;
    println!("{}", listener.local_addr()?);
    Ok(Server::builder().serve_with_incoming(EchoServer::new(Service), listener).await?)
}

async fn call(name: String, text: String) -> Outcome {
    let endpoint = Endpoint::from_shared(format!("http://{name}"))?;
    let connector = tower::service_fn(move |_| {
        let name = name.clone();
        async { ByteStream::connect(name).await.map(TokioIo::new) }
    });
    let mut client = EchoClient::new(endpoint.connect_with_connector(connector).await?);
    let answer = client.echo(Payload { bytes: text.into() }).await?.into_inner();
    println!("{}", String::from_utf8_lossy(&answer.bytes));
    Ok(())
}

#[tokio::main]
async fn main() -> Outcome {
    match &std::env::args().skip(1).collect::<Vec<_>>()[..] {
        [verb, name] if verb == "serve" => serve(name).await,
        [verb, name, text] if verb == "call" => call(name.clone(), text.clone()).await,
        _ => Err("usage: udapl-grpc-example serve HOST:PORT | call HOST:PORT TEXT".into()),
    }
}
