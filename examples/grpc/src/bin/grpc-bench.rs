//! Times calls between two processes, for `make bench`: `grpc-bench shm|unix-socket SIZE COUNT CALLERS`
//!
//! The callers share one channel, and the count. It prints the microseconds for each call, and then those of processor time in both processes.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use hyper_util::rt::TokioIo;
use tokio::net::{UnixListener, UnixStream};
use tokio_stream::wrappers::UnixListenerStream;
use tonic::transport::{Channel, Endpoint, Server};
use udapl::task::{ByteStream, StreamListener};
use udapl_grpc_example::echo_client::EchoClient;
use udapl_grpc_example::echo_server::EchoServer;
use udapl_grpc_example::{Payload, Service};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

async fn serve(kind: &str) -> Result<()> {
    let (server, service) = (Server::builder(), EchoServer::new(Service));
    if kind == "shm" {
        let listener = StreamListener::bind("127.0.0.1:0").await?;
        println!("{}", listener.local_addr()?);
        return Ok(server.serve_with_incoming(service, listener).await?);
    }
    let name = format!("\0udapl-grpc-bench-{}", std::process::id());
    let listener = UnixListenerStream::new(UnixListener::bind(&name)?);
    println!("{name}");
    Ok(server.serve_with_incoming(service, listener).await?)
}

async fn connect(kind: &str, name: &'static str) -> Result<Channel> {
    let endpoint = Endpoint::from_static("http://bench");
    let ours = tower::service_fn(move |_| async move { ByteStream::connect(name).await.map(TokioIo::new) });
    let theirs = tower::service_fn(move |_| async move { UnixStream::connect(name).await.map(TokioIo::new) });
    Ok(match kind {
        "shm" => endpoint.connect_with_connector(ours).await?,
        _ => endpoint.connect_with_connector(theirs).await?,
    })
}

/// The time that a process's present threads have run for.
fn processor_time(process: u32) -> Result<Duration> {
    let mut total = Duration::ZERO;
    for thread in std::fs::read_dir(format!("/proc/{process}/task"))? {
        let statistics = std::fs::read_to_string(thread?.path().join("schedstat"))?;
        total += Duration::from_nanos(statistics.split(' ').next().unwrap_or_default().parse()?);
    }
    Ok(total)
}

async fn call(mut client: EchoClient<Channel>, size: usize, count: u32) -> Result<()> {
    for number in 0..count {
        let answer = client.echo(Payload { bytes: vec![number as u8; size].into() }).await?.into_inner().bytes;
        if answer.len() != size || answer.iter().fold(0, |wrong, byte| wrong | (byte ^ number as u8)) != 0 {
            return Err(format!("answer {number} is wrong").into());
        }
    }
    Ok(())
}

async fn call_at_once(channel: &Channel, size: usize, count: u32, callers: u32) -> Result<()> {
    let spawn = |_| tokio::spawn(call(EchoClient::new(channel.clone()), size, count));
    for caller in (0..callers).map(spawn).collect::<Vec<_>>() {
        caller.await??;
    }
    Ok(())
}

async fn measure(channel: Channel, server: u32, size: usize, count: u32, callers: u32) -> Result<[Duration; 2]> {
    let (both, each) =
        (|| Result::Ok(processor_time(server)? + processor_time(std::process::id())?), count.div_ceil(callers));
    call_at_once(&channel, size, each / 8 + 4, callers).await?;
    let (before, start) = (both()?, Instant::now());
    call_at_once(&channel, size, each, callers).await?;
    Ok([start.elapsed(), both()?.saturating_sub(before)].map(|time| time / (each * callers)))
}

#[tokio::main]
async fn main() -> Result<()> {
    let (kind, size, count, callers) = match &std::env::args().skip(1).collect::<Vec<_>>()[..] {
        [kind] => return serve(kind).await,
        [kind, size, count, callers] => (kind.clone(), size.parse()?, count.parse()?, callers.parse()?),
        _ => return Err("usage: grpc-bench shm|unix-socket SIZE COUNT CALLERS".into()),
    };
    // Falling back to tcp would time the wrong thing.
    let mut command = Command::new(std::env::current_exe()?);
    let mut server = command.arg(&kind).env("UDAPL_TRANSPORTS", "shm").stdout(Stdio::piped()).spawn()?;
    let (id, output) = (server.id(), server.stdout.take().ok_or("the server has no output")?);
    let times = tokio::spawn(async move {
        let name = BufReader::new(output).lines().next().ok_or("the server did not start")??;
        measure(connect(&kind, name.leak()).await?, id, size, count, callers).await
    });
    let times = times.await;
    server.kill().and_then(|()| server.wait())?;
    let [elapsed, processor] = times??.map(|time| time.as_secs_f64() * 1e6);
    println!("{elapsed} {processor}");
    Ok(())
}
