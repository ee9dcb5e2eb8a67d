//! Sends each line of its input to `echo-server` and prints the answer, with no runtime but `block_on`.

use udapl::task::{block_on, connect};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let name = std::env::args().nth(1).ok_or("usage: echo-client HOST:PORT")?;
    block_on(async {
        let server = connect(name).await?;
        server.route().inspect(|route| eprintln!("connected by {route}"));
        for line in std::io::stdin().lines() {
            server.send_bytes(line?.as_bytes()).await?;
            let answer = server.recv().await?.ok_or("the server has gone")?;
            println!("{}", String::from_utf8_lossy(&answer));
        }
        Ok(server.close().await?)
    })
}
