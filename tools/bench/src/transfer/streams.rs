//! `ByteStream` and tokio's own sockets, in one loop between two processes that tokio runs as it does by default.

use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use rustix::time::{ClockId, clock_gettime};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use udapl::task::{ByteStream, Options, Transport};

use super::{Pattern, Setup, check, fill, pin};
use crate::comparison::Sample;

/// How long a paced client sleeps before each message, which leaves both sides idle.
const PAUSE: Duration = Duration::from_millis(1);

#[derive(Clone, Copy)]
struct Run {
    pattern: Pattern,
    size: usize,
    count: usize,
    is_client: bool,
    is_paced: bool,
}

fn processor_time() -> Duration {
    clock_gettime(ClockId::ProcessCPUTime).try_into().unwrap_or_default()
}

impl Run {
    /// Returns the time that it took, without the pauses.
    async fn transfer(self, stream: &mut (impl AsyncRead + AsyncWrite + Unpin), count: usize) -> Result<Duration> {
        let (turns, burst) = if self.pattern == Pattern::PingPong { (count, 1) } else { (1, count) };
        let (mut message, mut paused, start) = (vec![0; self.size], Duration::ZERO, Instant::now());
        for turn in 0..turns {
            if self.is_paced && self.is_client {
                let since = Instant::now();
                tokio::time::sleep(PAUSE).await;
                paused += since.elapsed();
            }
            // The last is the server's answer.
            for step in 0..=burst {
                if self.is_client == (step < burst) {
                    fill(&mut message, turn + step);
                    stream.write_all(&message).await?;
                } else {
                    stream.read_exact(&mut message).await?;
                    check(&message, self.size, turn + step)?;
                }
            }
        }
        Ok(start.elapsed() - paused)
    }

    /// Returns the time, and this process's processor time.
    async fn time(self, mut stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static) -> Result<[Duration; 2]> {
        let task = tokio::spawn(async move {
            self.transfer(&mut stream, self.count / 8 + 32).await?;
            let before = processor_time();
            Ok([self.transfer(&mut stream, self.count).await?, processor_time() - before])
        });
        task.await?
    }
}

async fn connect_and_time(kind: &str, run: Run, setup: &Setup, pair: UnixStream) -> Result<[Duration; 2]> {
    let name = |port: u64| format!("127.0.0.1:{port}");
    let transport = match kind {
        "shm" => Transport::Shm,
        "tcp" => Transport::Tcp,
        "unix-socket" => {
            pair.set_nonblocking(true)?;
            return run.time(tokio::net::UnixStream::from_std(pair)?).await;
        }
        "tcp-socket" => {
            let listener = TcpListener::bind(name(0)).await?;
            let port = setup.exchange(listener.local_addr()?.port().into())?;
            let stream = if run.is_client { TcpStream::connect(name(port)).await? } else { listener.accept().await?.0 };
            stream.set_nodelay(true)?;
            return run.time(stream).await;
        }
        _ => bail!("there is no stream `{kind}`"),
    };
    let options = Options::default().transports([transport]);
    let listener = options.listen(name(0)).await?;
    let port = setup.exchange(listener.local_addr().port().into())?;
    let connection = if run.is_client { options.connect(name(port)).await? } else { listener.accept().await? };
    run.time(ByteStream::new(connection)).await
}

/// Microseconds for one round trip or one message of a stream. `variant` is a kind of stream, and then any of `,one-cpu`,
/// `,one-thread` and `,paced`. The process has no other thread yet.
pub fn time(variant: &str, setup: &Setup, pair: UnixStream, pattern: Pattern, count: usize) -> Result<Sample> {
    let (kind, has) = (variant.split(',').next().unwrap_or_default(), |word| variant.split(',').any(|it| it == word));
    if has("one-cpu") {
        pin(0)?;
    }
    let mut runtime = if has("one-thread") {
        tokio::runtime::Builder::new_current_thread()
    } else {
        tokio::runtime::Builder::new_multi_thread()
    };
    let run = Run { pattern, size: setup.size, count, is_client: setup.is_client, is_paced: has("paced") };
    let [elapsed, ours] = runtime.enable_all().build()?.block_on(connect_and_time(kind, run, setup, pair))?;
    let both = ours + Duration::from_nanos(setup.exchange(ours.as_nanos() as u64)?);
    let each = |time: Duration| time.as_secs_f64() * 1e6 / count as f64;
    Ok(Sample { figure: each(elapsed), processor: Some(each(both)) })
}
