//! Copies a file by RDMA write.
//!
//! The receiver exposes a ring of slots and names it in its accept. The sender writes a slot, with the length as
//! immediate data, only while it has a credit; the receiver returns a credit for each slot that it has stored. An empty
//! write ends the file, and the receiver answers with the checksum of what it stored.

use std::fs::File;
use std::io::{Read, Write};
use std::process::ExitCode;

use udapl::task::{Connection, Node, block_on};
use udapl::{Access, Buffer, PostFlags, RemoteMemory, Work};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

const SLOTS: usize = 8;
const SLOT_LEN: usize = 256 * 1024;
const USAGE: &str = "usage: copy receive ADAPTER FILE\n       copy send ADAPTER ADDRESS QUALIFIER FILE";

async fn receive(node: Node, path: &str) -> Result<()> {
    let mut file = File::create(path).map_err(|error| format!("cannot create {path}: {error}"))?;
    let ring = node.zone().expose(SLOTS * SLOT_LEN, Access::REMOTE_WRITE)?;
    let acceptor = node.listen(None)?;
    println!("{} {}", node.address(), acceptor.qualifier());
    let sender = node.accept(&acceptor.request().await?, &ring.remote().to_bytes())?;
    let (mut checksum, mut chunk) = (crc32fast::Hasher::new(), vec![0; SLOT_LEN]);
    for slot in (0..SLOTS).cycle() {
        let written = sender.recv_completion().await?.ok_or("the sender left before the end of the file")?;
        let len = written.immediate.ok_or("the sender sent no length")? as usize;
        if len == 0 {
            break;
        }
        let chunk = chunk.get_mut(..len).ok_or("the sender overran a slot")?;
        ring.read(slot * SLOT_LEN, chunk)?;
        checksum.update(chunk);
        file.write_all(chunk)?;
        sender.send_bytes(&[]).detach();
    }
    file.sync_all()?;
    sender.send_bytes(&checksum.finalize().to_be_bytes()).detach();
    Ok(sender.closed().await?)
}

async fn next_answer(receiver: &Connection) -> Result<Buffer> {
    Ok(receiver.recv().await?.ok_or("the receiver left before the end of the file")?)
}

async fn send(node: Node, address: &str, qualifier: &str, path: &str) -> Result<()> {
    let mut file = File::open(path).map_err(|error| format!("cannot open {path}: {error}"))?;
    let receiver = node.connect(address.parse()?, qualifier.parse()?).await?;
    let ring = RemoteMemory::from_bytes(&receiver.peer_data())?;
    let pool = node.zone().pool(SLOTS, SLOT_LEN)?;
    let progress = indicatif::ProgressBar::new(file.metadata()?.len());
    let (mut checksum, mut writes) = (crc32fast::Hasher::new(), std::collections::VecDeque::new());
    for slot in (0..SLOTS).cycle() {
        if let Some(oldest) = (writes.len() == SLOTS).then(|| writes.pop_front()).flatten() {
            // The write's end frees its buffer here, and the credit frees its slot there.
            oldest.await?;
            next_answer(&receiver).await?;
        }
        let mut chunk = pool.take().ok_or("every buffer is in flight")?;
        let len = file.read(&mut chunk)?;
        chunk.set_len(len)?;
        checksum.update(&chunk);
        let work = Work::WriteWithImmediate(ring.at((slot * SLOT_LEN) as u64), len as u32);
        writes.push_back(receiver.post(work, chunk, PostFlags::empty()));
        progress.inc(len as u64);
        if len == 0 {
            break;
        }
    }
    let mut stored = next_answer(&receiver).await?;
    while stored.is_empty() {
        stored = next_answer(&receiver).await?;
    }
    progress.finish_and_clear();
    let checksum = checksum.finalize();
    if *stored != checksum.to_be_bytes() {
        return Err("the receiver's checksum differs".into());
    }
    println!("copied {} bytes, CRC-32 {checksum:08x}", progress.position());
    Ok(receiver.close().await?)
}

fn run() -> Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let node = |adapter| -> Result<Node> { Ok(Node::new(&udapl::open(adapter)?)?) };
    match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["receive", adapter, path] => block_on(receive(node(adapter)?, path)),
        ["send", adapter, address, qualifier, path] => block_on(send(node(adapter)?, address, qualifier, path)),
        _ => Err(USAGE.into()),
    }
}

fn main() -> ExitCode {
    run().inspect_err(|error| eprintln!("{error}")).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}
