//! Sends every message back, with a tokio task for each client. Usage: `echo-server HOST:PORT`

use udapl::task::{Connection, Error};

async fn echo(client: Connection) -> Result<(), Error> {
    while let Some(message) = client.recv().await? {
        client.send(message).await?;
    }
    Ok(())
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let listener = udapl::task::listen(std::env::args().nth(1).ok_or("usage: echo-server HOST:PORT")?).await?;
    println!("{}", listener.local_addr());
    loop {
        tokio::spawn(echo(listener.accept().await?));
    }
}
