//! Sends each line of its input to `echo-server` and prints the answer, with no runtime but `block_on`.

use udapl::task::{Node, block_on};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let [_, adapter, address, qualifier] = &std::env::args().collect::<Vec<_>>()[..] else {
        return Err("usage: echo-client ADAPTER ADDRESS QUALIFIER".into());
    };
    block_on(async {
        let server = Node::new(&udapl::open(adapter)?)?.connect(address.parse()?, qualifier.parse()?).await?;
        for line in std::io::stdin().lines() {
            server.send_bytes(line?.as_bytes()).await?;
            let answer = server.recv().await?.ok_or("the server has gone")?;
            println!("{}", String::from_utf8_lossy(&answer));
        }
        Ok(server.close().await?)
    })
}
