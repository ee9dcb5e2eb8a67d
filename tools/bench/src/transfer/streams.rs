//! `ByteStream` and tokio's own sockets, in one loop between two processes that tokio runs as it does by default.

use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream, UnixListener, UnixStream};
use udapl::task::{ByteStream, Listener, Options, StreamListener, Transport};

use super::{PAUSE, Pattern, Setup, check, fill, pin, processor_time};
use crate::comparison::Sample;

const SHORT_ANSWER: usize = 8;

trait Duplex: AsyncRead + AsyncWrite + Unpin + Send {}
impl<T: AsyncRead + AsyncWrite + Unpin + Send> Duplex for T {}
type Stream = Box<dyn Duplex>;

/// This side's listener, and the name of the other's. Only the client connects.
enum Connector {
    ByName(StreamListener, Box<Options>, String),
    /// Both ends are made as connections, so the stream travels in frames, as on RDMA.
    InFrames(Listener, Box<Options>, String),
    Unix(UnixListener, String),
    Tcp(TcpListener, String),
}

impl Connector {
    async fn new(setup: &Setup<'_>) -> Result<Self> {
        let name = |port: u64| format!("127.0.0.1:{port}");
        let transport = match setup.choice() {
            "shm" => Transport::Shm,
            "tcp" => Transport::Tcp,
            "unix-socket" => {
                let (name, process) = (|process| format!("\0udapl-bench-{process}"), u64::from(std::process::id()));
                return Ok(Self::Unix(UnixListener::bind(name(process))?, name(setup.exchange(process)?)));
            }
            "tcp-socket" => {
                let listener = TcpListener::bind(name(0)).await?;
                let port = setup.exchange(listener.local_addr()?.port().into())?;
                return Ok(Self::Tcp(listener, name(port)));
            }
            kind => bail!("there is no stream `{kind}`"),
        };
        let options = Options::default().transports([transport]);
        let listener = options.listen(name(0)).await?;
        let peer = name(setup.exchange(listener.local_addr().port().into())?);
        if setup.has("in-frames") {
            return Ok(Self::InFrames(listener, options.into(), peer));
        }
        Ok(Self::ByName(listener.into(), options.into(), peer))
    }

    async fn open(&self, is_client: bool) -> Result<Stream> {
        Ok(match self {
            Self::ByName(_, options, name) if is_client => Box::new(ByteStream::connect_with(name, options).await?),
            Self::ByName(listener, ..) => Box::new(listener.accept().await?.0),
            Self::InFrames(_, options, name) if is_client => Box::new(ByteStream::new(options.connect(name).await?)),
            Self::InFrames(listener, ..) => Box::new(ByteStream::new(listener.accept().await?)),
            Self::Unix(_, name) if is_client => Box::new(UnixStream::connect(name).await?),
            Self::Unix(listener, _) => Box::new(listener.accept().await?.0),
            Self::Tcp(listener, name) => {
                let stream = if is_client { TcpStream::connect(name).await? } else { listener.accept().await?.0 };
                stream.set_nodelay(true)?;
                Box::new(stream)
            }
        })
    }
}

#[derive(Clone, Copy)]
struct Run {
    pattern: Pattern,
    size: usize,
    answer_size: usize,
    connections: usize,
    is_client: bool,
    is_paced: bool,
    reconnects: bool,
}

impl Run {
    /// Numbers its messages from `first`. Returns the time that it took, without the pauses.
    async fn transfer(self, stream: &mut Stream, first: usize, count: usize) -> Result<Duration> {
        let (turns, burst) = if self.pattern == Pattern::PingPong { (count, 1) } else { (1, count) };
        let (mut buffer, mut paused) = (vec![0; self.size.max(self.answer_size)], Duration::ZERO);
        let start = Instant::now();
        for turn in first..first + turns {
            if self.is_paced && self.is_client {
                let since = Instant::now();
                tokio::time::sleep(PAUSE).await;
                paused += since.elapsed();
            }
            // The last is the server's answer.
            for step in 0..=burst {
                let message = &mut buffer[..if step < burst { self.size } else { self.answer_size }];
                if self.is_client == (step < burst) {
                    fill(message, turn + step);
                    stream.write_all(message).await?;
                } else {
                    stream.read_exact(message).await?;
                    check(message, message.len(), turn + step)?;
                }
            }
        }
        Ok(start.elapsed() - paused)
    }

    /// Moves `count` messages on each stream, in a task for each. Returns the time until the last has ended, or with
    /// pauses, the sum of the times that each waited for answers.
    async fn on_each(self, streams: &mut Vec<Stream>, count: usize) -> Result<Duration> {
        let (start, mut waited) = (Instant::now(), Duration::ZERO);
        let tasks = streams.drain(..).enumerate().map(|(index, mut stream)| {
            tokio::spawn(async move { (self.transfer(&mut stream, index * count, count).await, stream) })
        });
        for task in tasks.collect::<Vec<_>>() {
            let (time, stream) = task.await?;
            waited += time?;
            streams.push(stream);
        }
        Ok(if self.is_paced { waited } else { start.elapsed() })
    }

    async fn on_new_connections(self, connector: &Connector, count: usize) -> Result<Duration> {
        let start = Instant::now();
        for number in 0..count {
            self.transfer(&mut connector.open(self.is_client).await?, number, 1).await?;
        }
        Ok(start.elapsed())
    }

    /// Returns the time, and this process's processor time, for `count` messages on each connection.
    async fn time(self, connector: Connector, count: usize) -> Result<[Duration; 2]> {
        let mut streams = Vec::new();
        for _ in 0..if self.reconnects { 0 } else { self.connections } {
            let mut stream = connector.open(self.is_client).await?;
            // Connections may be accepted in another order than they were made in, so each is accepted before the next.
            if self.is_client {
                stream.read_u8().await?;
            } else {
                stream.write_u8(0).await?;
            }
            streams.push(stream);
        }
        let mut times = [Duration::ZERO; 2];
        // The first pass warms up.
        for count in [count / 8 + 32, count] {
            let before = processor_time();
            let elapsed = if self.reconnects {
                self.on_new_connections(&connector, count).await?
            } else {
                self.on_each(&mut streams, count).await?
            };
            times = [elapsed, processor_time() - before];
        }
        Ok(times)
    }
}

/// Microseconds for one round trip or one message of a stream. The variant is a kind of stream, and then any of
/// `,one-cpu`, `,one-thread`, `,paced`, `,short-answer`, `,in-frames`, and `,connections=N` or `,reconnects`. The process has no
/// other thread yet.
pub(super) fn time(setup: &Setup, pattern: Pattern, count: usize) -> Result<Sample> {
    let has = |word| setup.has(word);
    if has("one-cpu") {
        pin(0)?;
    }
    let mut runtime = if has("one-thread") {
        tokio::runtime::Builder::new_current_thread()
    } else {
        tokio::runtime::Builder::new_multi_thread()
    };
    let connections = setup.variant.split(',').find_map(|word| word.strip_prefix("connections=")).unwrap_or("1");
    let run = Run {
        pattern,
        size: setup.size,
        answer_size: if has("short-answer") { SHORT_ANSWER } else { setup.size },
        connections: connections.parse::<std::num::NonZero<usize>>()?.get(),
        is_client: setup.is_client,
        is_paced: has("paced"),
        reconnects: has("reconnects"),
    };
    // Connections that pause do so at the same time, so each can have the whole count.
    let count = if run.is_paced { count } else { count.div_ceil(run.connections) };
    let timing = async { tokio::spawn(run.time(Connector::new(setup).await?, count)).await? };
    let [elapsed, processor] = runtime.enable_all().build()?.block_on(timing)?;
    setup.sample(elapsed, processor, count * run.connections)
}
