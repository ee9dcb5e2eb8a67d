//! Copies a file in batches, over whatever paths join the two hosts.
//!
//! The sender maps the file and lends it. The receiver reads it into two buffers in turn, stores one while the other
//! fills, and answers with the checksum of what it stored. On two hosts, both need the same `UDAPL_SECRET`.

use std::fs::File;
use std::io::{Read, Write};
use std::process::ExitCode;

use udapl::Access;
use udapl::bulk::{Agent, Batch, Descriptor, Options, Span};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

const CHUNK: usize = 4 << 20;
const USAGE: &str = "usage: copy receive HOST:PORT FILE\n       copy send HOST:PORT FILE";

fn receive(agent: &Agent, name: &str, path: &str) -> Result<()> {
    let mut file = File::create(path).map_err(|error| format!("cannot create {path}: {error}"))?;
    let listener = agent.listen(name).wait()?;
    println!("{}", listener.local_addr());
    let sender = listener.accept().wait()?;
    let source = Descriptor::from_bytes(&sender.notification().wait()?.ok_or("the sender left")?)?;
    let (buffers, mut checksum) = (agent.register(vec![0; 2 * CHUNK]), crc32fast::Hasher::new());
    let progress = indicatif::ProgressBar::new(source.size() as u64);
    let mut reads = (0..source.size()).step_by(CHUNK).map(|remote| {
        let span = Span { local: remote % (2 * CHUNK), remote, len: CHUNK.min(source.size() - remote) };
        Batch::read(&buffers, &source, [span]).map(|batch| (span, sender.run(&batch)))
    });
    let mut next = reads.next().transpose()?;
    while let Some((Span { local, len, .. }, read)) = std::mem::replace(&mut next, reads.next().transpose()?) {
        read.wait()?;
        let chunk = buffers.slice(local..local + len)?;
        checksum.update(&chunk);
        file.write_all(&chunk)?;
        progress.inc(len as u64);
    }
    file.sync_all()?;
    progress.finish_and_clear();
    sender.notify(&checksum.finalize().to_be_bytes()).wait()?;
    Ok(sender.close().wait()?)
}

fn send(agent: &Agent, name: &str, path: &str) -> Result<()> {
    let mut file = File::open(path).map_err(|error| format!("cannot open {path}: {error}"))?;
    let loan = agent.map(&file, Access::empty())?.lend(.., Access::REMOTE_READ)?;
    let receiver = agent.connect(name).wait()?;
    receiver.notify(&loan.descriptor().to_bytes()).wait()?;
    let (mut checksum, mut chunk) = (crc32fast::Hasher::new(), vec![0; CHUNK]);
    while let len @ 1.. = file.read(&mut chunk)? {
        checksum.update(&chunk[..len]);
    }
    let (stored, checksum) = (receiver.notification().wait()?.ok_or("the receiver left")?, checksum.finalize());
    if stored != checksum.to_be_bytes() {
        return Err("the receiver's checksum differs".into());
    }
    println!("copied {} bytes, CRC-32 {checksum:08x}", loan.descriptor().size());
    Ok(receiver.close().wait()?)
}

fn run() -> Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let agent = || Agent::new(Options::default());
    match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["receive", name, path] => receive(&agent()?, name, path),
        ["send", name, path] => send(&agent()?, name, path),
        _ => Err(USAGE.into()),
    }
}

fn main() -> ExitCode {
    run().inspect_err(|error| eprintln!("{error}")).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}
