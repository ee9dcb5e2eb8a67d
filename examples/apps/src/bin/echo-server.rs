//! Sends every message back, with a tokio task for each client. Usage: `echo-server ADAPTER`

use udapl::task::{Connection, Error, Node};

async fn echo(client: Connection) -> Result<(), Error> {
    while let Some(message) = client.recv().await? {
        client.send(message).await?;
    }
    Ok(())
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let node = Node::new(&udapl::open(&std::env::args().nth(1).ok_or("usage: echo-server ADAPTER")?)?)?;
    let acceptor = node.listen(None)?;
    println!("{} {}", node.address(), acceptor.qualifier());
    tokio::runtime::Builder::new_current_thread().build()?.block_on(async {
        loop {
            tokio::spawn(echo(acceptor.accept().await?));
        }
    })
}
