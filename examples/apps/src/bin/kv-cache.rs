//! Moves a KV cache from a prefill server to a decode server.
//!
//! The prefill side lends its whole cache for reading, once. For each request it names the pages that hold it. The decode
//! side reads those into free pages of its own, with a deadline, and its notification lets the prefill side reuse them.
//! On two hosts, both need the same `UDAPL_SECRET`.

use std::process::ExitCode;
use std::time::{Duration, Instant};

use udapl::Access;
use udapl::bulk::{Agent, Batch, Descriptor, Memory, Options, Peer, Span};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

const PAGE: usize = 32 << 10;
const PAGES: usize = 1024;
const REQUESTS: usize = 8;
const REQUEST_PAGES: usize = PAGES / REQUESTS;
const USAGE: &str = "usage: kv-cache prefill HOST:PORT\n       kv-cache decode HOST:PORT";

/// Stands for the keys and values that a model would compute.
fn computed(page: usize) -> [u8; PAGE] {
    [(page % 251) as u8; PAGE]
}

async fn prefill(agent: Agent, name: &str) -> Result<()> {
    let cache = agent.allocate(PAGES * PAGE)?;
    cache.slice_mut(..)?.chunks_mut(PAGE).enumerate().for_each(|(page, bytes)| bytes.copy_from_slice(&computed(page)));
    let (loan, listener) = (cache.lend(.., Access::REMOTE_READ)?, agent.listen(name).await?);
    println!("{}", listener.local_addr());
    let decoder = listener.accept().await?;
    decoder.notify(&loan.descriptor().to_bytes()).await?;
    for request in 0..REQUESTS {
        let pages = (request..PAGES).step_by(REQUESTS).flat_map(|page| (page as u16).to_le_bytes());
        decoder.notify(&pages.collect::<Vec<_>>()).await?;
    }
    while let Some(notification) = decoder.notification().await? {
        println!("the pages of request {} are free again", notification[0]);
    }
    // Whatever the decode side does from here on, it reads no more.
    loan.take_back()?.fill(0);
    Ok(())
}

async fn fetch(server: Peer, cache: Memory, theirs: Descriptor, request: usize, pages: Vec<usize>) -> Result<()> {
    let first = request * REQUEST_PAGES * PAGE;
    let spans = pages.iter().enumerate().map(|(index, page)| Span {
        local: first + index * PAGE,
        remote: page * PAGE,
        len: PAGE,
    });
    server.run(&Batch::read(&cache, &theirs, spans)?.notify(&[request as u8]).timeout(Duration::from_secs(10))).await?;
    // These pages can be used while other requests' are still arriving.
    let arrived = cache.slice(first..first + pages.len() * PAGE)?;
    let is_right = arrived.chunks(PAGE).zip(pages).all(|(bytes, page)| bytes == computed(page));
    if is_right { Ok(()) } else { Err(format!("request {request} arrived wrong").into()) }
}

async fn decode(agent: Agent, name: &str) -> Result<()> {
    let (cache, server) = (agent.register(vec![0; PAGES * PAGE]), agent.connect(name).await?);
    let theirs = Descriptor::from_bytes(&server.notification().await?.ok_or("the server left")?)?;
    let (start, mut fetches) = (Instant::now(), tokio::task::JoinSet::new());
    for request in 0..REQUESTS {
        let table = server.notification().await?.ok_or("the server left")?;
        let pages = table.as_chunks().0.iter().map(|page| u16::from_le_bytes(*page).into()).collect();
        fetches.spawn(fetch(server.clone(), cache.clone(), theirs, request, pages));
    }
    fetches.join_all().await.into_iter().collect::<Result<()>>()?;
    println!("moved and checked {PAGES} pages in {:.1?}", start.elapsed());
    server.paths().iter().for_each(|path| println!("{path}"));
    Ok(server.close().await?)
}

async fn run() -> Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["prefill", name] => prefill(Agent::new(Options::default())?, name).await,
        ["decode", name] => decode(Agent::new(Options::default())?, name).await,
        _ => Err(USAGE.into()),
    }
}

#[tokio::main]
async fn main() -> ExitCode {
    run().await.inspect_err(|error| eprintln!("{error}")).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}
