//! It measures the process's memory, and so has a process to itself.
#![cfg(target_os = "linux")]

use std::time::{Duration, Instant};

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use udapl::task::{ByteStream, Options, Transport};

const PAIRS: usize = 50;

/// A page that both ends map counts for each.
fn resident_kib() -> usize {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let field =
        |name| status.lines().find_map(|line| line.strip_prefix(name)?.trim().strip_suffix(" kB")?.parse().ok());
    ["RssAnon:", "RssShmem:"].map(|name| -> usize { field(name).unwrap() }).iter().sum()
}

#[tokio::test]
async fn an_idle_stream_gives_back_the_memory_of_a_burst() {
    let listener = udapl::task::listen("127.0.0.1:0").await.unwrap();
    let (bytes, mut back) = (vec![7; 3 << 20], vec![1; 3 << 20]);
    // A stream in frames has a tcp endpoint here, whose own buffers count too.
    for (transport, is_in_frames, most) in
        [(Transport::Shm, false, 64), (Transport::Tcp, false, 64), (Transport::Tcp, true, 512)]
    {
        let (options, before, mut streams) = (Options::default().transports([transport]), resident_kib(), Vec::new());
        for _ in 0..PAIRS {
            let mut client = match is_in_frames {
                true => ByteStream::new(options.connect(listener.local_addr()).await.unwrap()),
                false => ByteStream::connect_with(listener.local_addr(), &options).await.unwrap(),
            };
            let mut server = ByteStream::new(listener.accept().await.unwrap());
            tokio::try_join!(client.write_all(&bytes), server.read_exact(&mut back)).unwrap();
            tokio::try_join!(server.write_all(&bytes), client.read_exact(&mut back)).unwrap();
            streams.push((client, server));
        }
        let (each, deadline) =
            (|| resident_kib().saturating_sub(before) / (2 * PAIRS), Instant::now() + Duration::from_secs(30));
        while each() >= most {
            assert!(Instant::now() < deadline, "each end holds {} KiB on {transport}", each());
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
        println!("{transport}: {} KiB", each());
        for (client, server) in &mut streams {
            back.fill(0);
            tokio::try_join!(client.write_all(&bytes), server.read_exact(&mut back)).unwrap();
            assert!(back == bytes);
        }
    }
}
