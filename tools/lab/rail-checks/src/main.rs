//! Moves batches between two hosts while their links change, and checks every byte and every notification.
//!
//! Both sides get the same steps, each `SIDE: COMMAND => PATH,PATH`. That side, `client` or `server`, runs the command while
//! batches flow. The step is over once exactly those paths carry data. In turn, the client writes and reads.
//!
//! With `JUDGE_TIMES=1`, which needs an idle machine, a link that goes down may add no more than [`COST_LIMIT`] to a batch.

use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use udapl::Access;
use udapl::bulk::{Agent, Batch, Descriptor, Memory, Options, Path, Peer, Span};

const USAGE: &str = "usage: rail-checks server|client NAME PAGES STEP...";
const PAGE: usize = 16 << 10;
const TIME_LIMIT: Duration = Duration::from_secs(60);
const COST_LIMIT: Duration = Duration::from_secs(1);

struct Step<'a> {
    side: &'a str,
    command: &'a str,
    paths: Vec<&'a str>,
}

impl<'a> Step<'a> {
    fn parse(text: &'a str) -> Option<Self> {
        let (side, rest) = text.split_once(": ")?;
        rest.split_once(" => ").map(|(command, paths)| Self { side, command, paths: paths.split(',').collect() })
    }

    fn act(&self) -> Result<()> {
        ensure!(Command::new("sh").args(["-c", self.command]).status()?.success(), "`{}` failed", self.command);
        Ok(())
    }
}

fn byte(round: usize, page: usize) -> u8 {
    (round.wrapping_mul(31).wrapping_add(page) % 251) as u8
}

/// The client's page n is the server's page n from the end.
fn check(bytes: &[u8], round: usize, is_server: bool) -> Result<()> {
    for (index, found) in bytes.chunks(PAGE).enumerate() {
        let page = if is_server { bytes.len() / PAGE - 1 - index } else { index };
        ensure!(found == [byte(round, page); PAGE], "page {page} of round {round} is wrong");
    }
    Ok(())
}

fn next_text(peer: &Peer) -> Result<Option<String>> {
    Ok(peer.notification().wait()?.map(String::from_utf8).transpose()?)
}

fn serve(agent: &Agent, name: &str, memory: &Memory, steps: &[Step<'_>]) -> Result<()> {
    let (loan, mut seen) = (memory.lend(.., Access::REMOTE_READ | Access::REMOTE_WRITE)?, vec![0; memory.size()]);
    let peer = agent.listen(name).wait()?.accept().wait()?;
    peer.notify(&loan.descriptor().to_bytes()).wait()?;
    let mut round = 0;
    std::thread::scope(|scope| {
        let mut actions = Vec::new();
        while let Some(text) = next_text(&peer)? {
            if let Some(step) = text.strip_prefix("step ") {
                let step = &steps[step.parse::<usize>()?];
                actions.push(scope.spawn(|| step.act()));
                continue;
            }
            ensure!(text == round.to_string(), "the notification of round {round} is `{text}`");
            memory.copy_to(0, &mut seen)?;
            check(&seen, round - round % 2, true)?;
            // The client may close as soon as it has this.
            let _answer = peer.notify(text.as_bytes());
            round += 1;
        }
        actions.into_iter().try_for_each(|action| action.join().expect("it does not panic"))
    })?;
    println!("the server had each of {round} notifications once, after its data");
    Ok(())
}

struct Client<'a> {
    peer: Peer,
    memory: &'a Memory,
    loan: Descriptor,
    round: usize,
}

impl Client<'_> {
    /// Runs one batch. Returns its time and the paths that it used.
    fn round(&mut self) -> Result<(Duration, Vec<String>)> {
        let (round, pages, is_write) = (self.round, self.memory.size() / PAGE, self.round.is_multiple_of(2));
        for (page, bytes) in self.memory.slice_mut(..)?.chunks_mut(PAGE).enumerate() {
            bytes.fill(if is_write { byte(round, page) } else { u8::MAX });
        }
        let spans = (0..pages).map(|page| Span { local: page * PAGE, remote: (pages - 1 - page) * PAGE, len: PAGE });
        let batch = if is_write { Batch::write } else { Batch::read }(self.memory, &self.loan, spans)?;
        let (peer, before, start) = (&self.peer, self.peer.paths(), Instant::now());
        let transfer = peer.run(&batch.notify(round.to_string().as_bytes()).timeout(TIME_LIMIT));
        transfer.wait().with_context(|| format!("{:#?}", peer.paths()))?;
        let elapsed = start.elapsed();
        check(&self.memory.slice(..)?, round - round % 2, false)?;
        ensure!(next_text(peer)? == Some(round.to_string()), "the server's answer to round {round} is wrong");
        self.round += 1;
        let has_moved = |(index, path): &(usize, Path)| path.bytes > before.get(*index).map_or(0, |it| it.bytes);
        let mut used: Vec<_> = peer.paths().into_iter().enumerate().filter(has_moved).map(|(_, it)| it.name).collect();
        used.sort();
        Ok((elapsed, used))
    }

    fn take_step(&mut self, index: usize, step: &Step<'_>) -> Result<()> {
        let (peer, start) = (self.peer.clone(), Instant::now());
        let act = || {
            // By then a batch has most of its bytes still to move.
            std::thread::sleep(Duration::from_millis(30));
            if step.side == "client" {
                step.act()
            } else {
                Ok(peer.notify(format!("step {index}").as_bytes()).wait()?)
            }
        };
        let (mut slowest, mut settled) = (Duration::ZERO, Vec::new());
        std::thread::scope(|scope| {
            let acting = scope.spawn(act);
            // A write and a read in a row show that it has settled. A third varies the kind that the next step meets.
            while settled.len() < 2 + index % 2 {
                let (has_acted, (elapsed, used)) = (acting.is_finished(), self.round()?);
                ensure!(start.elapsed() < TIME_LIMIT, "data goes by {used:?}: {:#?}", peer.paths());
                if has_acted && used == step.paths {
                    settled.push(elapsed)
                } else {
                    settled.clear()
                }
                slowest = slowest.max(elapsed);
            }
            acting.join().expect("it does not panic")
        })?;
        let (usual, Step { side, command, paths }) = (settled[settled.len() - 1], step);
        let cost = slowest - usual;
        println!("{side}: {command} => {paths:?}: it cost {cost:.2?}, and a batch takes {usual:.2?}");
        let is_judged = command.ends_with(" down") && std::env::var("JUDGE_TIMES").is_ok_and(|value| value == "1");
        ensure!(cost < COST_LIMIT || !is_judged, "that is over {COST_LIMIT:?}");
        Ok(())
    }
}

fn drive(agent: &Agent, name: &str, memory: &Memory, steps: &[Step<'_>]) -> Result<()> {
    let start = Instant::now();
    let peer = loop {
        match agent.connect(name).wait() {
            // The other host may still be starting.
            Err(_) if start.elapsed() < TIME_LIMIT => std::thread::sleep(Duration::from_millis(100)),
            connected => break connected?,
        }
    };
    let loan = Descriptor::from_bytes(&peer.notification().wait()?.context("the server has closed")?)?;
    let mut client = Client { peer, memory, loan, round: 0 };
    steps.iter().enumerate().try_for_each(|(index, step)| client.take_step(index, step))?;
    let paths = client.peer.paths();
    paths.iter().for_each(|path| println!("{path}"));
    ensure!(paths.iter().any(|path| path.retries > 0), "no link was cut in the middle of a batch");
    Ok(client.peer.close().wait()?)
}

fn main() -> Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [side, name, pages, steps @ ..] = &arguments[..] else { bail!(USAGE) };
    let steps: Vec<_> = steps.iter().map(|text| Step::parse(text)).collect::<Option<_>>().context(USAGE)?;
    let agent = Agent::new(Options::default())?;
    let memory = agent.register(vec![0; pages.parse::<usize>()? * PAGE]);
    match &**side {
        "server" => serve(&agent, name, &memory, &steps),
        "client" => drive(&agent, name, &memory, &steps),
        _ => bail!(USAGE),
    }
}
