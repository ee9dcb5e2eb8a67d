//! The programs of `test-paths`. Both print the library's log, down to its information.
//!
//! `path-checks listen NAME` greets each client until its input ends. `path-checks connect NAME SECONDS` connects twice
//! with that timeout, awaits the greeting, and prints each route.

use std::io::{self, Read};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use udapl::task::{Listener, Options, block_on, listen};

const GREETING: &[u8] = b"hello";

async fn greet_all(listener: Listener) {
    while let Ok(connection) = listener.accept().await {
        connection.send_bytes(GREETING).detach();
    }
}

async fn call(options: &Options, name: &str) -> Result<()> {
    let connection = options.connect(name).await?;
    let route = connection.route().context("it has no route")?;
    ensure!(connection.recv().await?.as_deref() == Some(GREETING), "no greeting came on {route}");
    println!("{route}");
    Ok(())
}

struct Printer;

impl log::Log for Printer {
    fn enabled(&self, _: &log::Metadata<'_>) -> bool {
        true
    }

    fn log(&self, record: &log::Record<'_>) {
        println!("{}: {}", record.level(), record.args());
    }

    fn flush(&self) {}
}

fn main() -> Result<()> {
    ensure!(log::set_logger(&Printer).is_ok(), "there is a logger already");
    log::set_max_level(log::LevelFilter::Info);
    match &Vec::from_iter(std::env::args().skip(1))[..] {
        [verb, name] if verb == "listen" => {
            let listener = block_on(listen(name))?;
            std::thread::spawn(move || block_on(greet_all(listener)));
            println!("listening");
            Ok(io::stdin().read_to_end(&mut Vec::new()).map(drop)?)
        }
        [verb, name, seconds] if verb == "connect" => {
            let options = Options::default().connect_timeout(Duration::from_secs(seconds.parse()?));
            (0..2).try_for_each(|_| block_on(call(&options, name)))
        }
        _ => bail!("use: path-checks listen NAME | path-checks connect NAME SECONDS"),
    }
}
