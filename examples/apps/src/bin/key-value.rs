//! A key-value store that clients read with one-sided reads: a look-up never runs the server's code.
//!
//! The table is an array of buckets with linear probing. The server may rewrite a bucket while a client reads it, so
//! each has a checksum, and a client that finds it wrong reads again.

use std::process::ExitCode;

use udapl::task::{Connection, Node, block_on};
use udapl::{Access, Exposed, RemoteMemory};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

const BUCKETS: usize = 1024;
/// A CRC-32 of the rest, then `KEY=VALUE` padded with zeros. An empty bucket is all zeros.
const BUCKET_LEN: usize = 128;
const REREADS: usize = 1000;
const USAGE: &str = "usage: key-value serve ADAPTER   (reads KEY=VALUE lines)\n       \
                     key-value get ADAPTER ADDRESS QUALIFIER KEY";

/// The offsets of the buckets that may hold a key, in order.
fn probes(key: &str) -> impl Iterator<Item = usize> {
    let home = crc32fast::hash(key.as_bytes()) as usize % BUCKETS;
    (0..BUCKETS).map(move |step| (home + step) % BUCKETS * BUCKET_LEN)
}

/// A bucket's key and value, if it has any.
fn entry(bucket: &[u8]) -> Option<(&str, &str)> {
    str::from_utf8(&bucket[4..]).ok()?.trim_end_matches('\0').split_once('=')
}

fn put(table: &Exposed, line: &str) -> Result<()> {
    let (key, _) = line.split_once('=').ok_or("expected KEY=VALUE")?;
    let mut new = [0; BUCKET_LEN];
    new[4..].get_mut(..line.len()).ok_or("an entry holds at most 124 bytes")?.copy_from_slice(line.as_bytes());
    let checksum = crc32fast::hash(&new[4..]);
    new[..4].copy_from_slice(&checksum.to_be_bytes());
    for offset in probes(key) {
        let mut old = [0; BUCKET_LEN];
        table.read(offset, &mut old)?;
        if entry(&old).is_none_or(|(taken, _)| taken == key) {
            return Ok(table.write(offset, &new)?);
        }
    }
    Err("the table is full".into())
}

fn serve(node: Node) -> Result<()> {
    let table = node.zone().expose(BUCKETS * BUCKET_LEN, Access::REMOTE_READ)?;
    let (acceptor, description) = (node.listen(None)?, table.remote().to_bytes());
    println!("{} {}", node.address(), acceptor.qualifier());
    let runtime = tokio::runtime::Builder::new_current_thread().build()?;
    std::thread::spawn(move || {
        runtime.block_on(async {
            while let Ok(request) = acceptor.request().await {
                match node.accept(&request, &description) {
                    Ok(client) => drop(tokio::spawn(async move { client.closed().await })),
                    Err(error) => eprintln!("cannot accept a client: {error}"),
                }
            }
        });
    });
    for line in std::io::stdin().lines() {
        match put(&table, &line?) {
            Ok(()) => println!("stored"),
            Err(error) => println!("not stored: {error}"),
        }
    }
    Ok(())
}

async fn read_bucket(server: &Connection, bucket: RemoteMemory) -> Result<udapl::Buffer> {
    for _ in 0..REREADS {
        let bytes = server.read(server.buffer(BUCKET_LEN)?, bucket).await?;
        if bytes.iter().all(|byte| *byte == 0) || bytes[..4] == crc32fast::hash(&bytes[4..]).to_be_bytes() {
            return Ok(bytes);
        }
    }
    Err("a bucket stays damaged".into())
}

async fn get(node: Node, address: &str, qualifier: &str, key: &str) -> Result<()> {
    let server = node.connect(address.parse()?, qualifier.parse()?).await?;
    let table = RemoteMemory::from_bytes(&server.peer_data())?;
    for offset in probes(key) {
        match entry(&read_bucket(&server, table.at(offset as u64)).await?) {
            Some((found, value)) if found == key => {
                println!("{value}");
                return Ok(());
            }
            Some(_) => {}
            None => break,
        }
    }
    Err(format!("there is no key `{key}`").into())
}

fn run() -> Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let node = |adapter| -> Result<Node> { Ok(Node::new(&udapl::open(adapter)?)?) };
    match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["serve", adapter] => serve(node(adapter)?),
        ["get", adapter, address, qualifier, key] => block_on(get(node(adapter)?, address, qualifier, key)),
        _ => Err(USAGE.into()),
    }
}

fn main() -> ExitCode {
    run().inspect_err(|error| eprintln!("{error}")).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}
