//! The kit's own test: it must fail providers that are broken on purpose, and name the rule.

use std::any::Any;
use std::process::{Command, ExitCode};
use std::sync::Arc;

use libtest_mimic::{Arguments, Failed, Trial};
use parking_lot::Mutex;
use udapl::provider::{
    Cno, Completions, ConnSink, Entry, Ep, EpConfig, Evd, Ia, Listener, ListenerSink, Region, Request, Segment, WorkId,
    Zone, downcast, inventory,
};
use udapl::{Abilities, Access, Adapter, Address, Attributes, PostFlags, RemoteMemory, Result, Work};
use udapl_conformance::Subject;

/// Set in the runs of the kit that this test starts.
const FLAW: &str = "KIT_TEST_FLAW";

/// Each flaw, a case that must find it, and the rule that the failure must name.
const FLAWS: [(&str, &str, &str); 5] = [
    ("loses_a_completion", "sizes::sends_of_any_size_arrive_in_library_memory", "DTO-3"),
    ("reorders_sends", "sizes::every_small_size_arrives", "DTO-3"),
    ("skips_the_key_check", "protection::a_wrong_remote_key_is_refused", "DTO-7"),
    ("never_notifies", "notifiers::the_descriptor_is_readable_while_triggered", "CNO-6"),
    ("hangs", "queues::an_overflow_is_reported_with_its_buffers", "EVD-13"),
];

fn has(flaw: &str) -> bool {
    std::env::var(FLAW).is_ok_and(|chosen| chosen == flaw)
}

/// Every region of this process.
static REGIONS: Mutex<Vec<RemoteMemory>> = Mutex::new(Vec::new());

struct FlawedIa(Box<dyn Ia>);

// SAFETY: shm keeps the promises. The flaws move data only between live buffers and regions of the kit's own.
unsafe impl Ia for FlawedIa {
    fn attributes(&self) -> Attributes {
        // With both sides in one process, each can look up the other's keys.
        let mut attributes = self.0.attributes();
        attributes.abilities &= Abilities::ATOMICS;
        attributes
    }

    fn create_zone(&self) -> Result<Arc<dyn Zone>> {
        Ok(Arc::new(FlawedZone(self.0.create_zone()?)))
    }

    fn create_evd(&self, capacity: u32, cno: Arc<dyn Cno>) -> Result<Box<dyn Evd>> {
        Ok(Box::new(FlawedEvd(self.0.create_evd(capacity, cno)?)))
    }

    fn create_ep(&self, mut config: EpConfig<'_>) -> Result<Arc<dyn Ep>> {
        config.zone = &*downcast::<FlawedZone>(config.zone)?.0;
        Ok(Arc::new(FlawedEp { inner: self.0.create_ep(config)?, held: Mutex::default() }))
    }

    fn listen(&self, qualifier: u64, sink: ListenerSink) -> Result<Box<dyn Listener>> {
        self.0.listen(qualifier, sink)
    }

    fn wake(&self) {
        self.0.wake();
    }

    fn close(&self) {
        self.0.close();
    }
}

struct FlawedZone(Arc<dyn Zone>);

impl Zone for FlawedZone {
    unsafe fn register(&self, address: *mut u8, len: usize, access: Access) -> Result<Arc<dyn Region>> {
        // SAFETY: the caller's promise is passed on.
        let region = unsafe { self.0.register(address, len, access) }?;
        REGIONS.lock().push(RemoteMemory { address: address.addr() as u64, len: len as u64, key: region.remote_key() });
        Ok(region)
    }
}

struct FlawedEvd(Box<dyn Evd>);

impl Evd for FlawedEvd {
    fn attachment(&self) -> Arc<dyn Any + Send + Sync> {
        self.0.attachment()
    }

    fn poll(&mut self, out: &mut Completions) {
        // Only now and then, as a real fault would.
        if has("loses_a_completion") && fastrand::u8(..3) == 0 {
            self.0.poll(&mut Completions::default());
        }
        self.0.poll(out);
    }

    fn arm(&mut self) {
        if !has("never_notifies") {
            self.0.arm();
        }
    }

    fn resize(&mut self, capacity: u32) -> Result<()> {
        self.0.resize(capacity)
    }
}

struct FlawedEp {
    inner: Arc<dyn Ep>,
    /// A send that waits for the next one to overtake it.
    held: Mutex<Option<(WorkId, Vec<Segment>)>>,
}

impl Ep for FlawedEp {
    fn connect(&self, address: Address, qualifier: u64, private_data: &[u8], sink: ConnSink) -> Result<()> {
        self.inner.connect(address, qualifier, private_data, sink)
    }

    fn accept(&self, request: Box<dyn Request>, private_data: &[u8], sink: ConnSink) {
        self.inner.accept(request, private_data, sink);
    }

    unsafe fn post(&self, id: WorkId, work: &Work, segments: &[Segment], flags: PostFlags) -> Result<()> {
        // SAFETY: the segments are those of work that has not completed, so the caller's promise covers them.
        let post = |id, work: Work, segments: &[Segment]| unsafe { self.inner.post(id, &work, segments, flags) };
        match *work {
            // The completions stay in order, so only the data can show this.
            Work::Send if has("reorders_sends") => {
                let mut held = self.held.lock();
                let Some((first, overtaken)) = held.take() else {
                    *held = Some((id, segments.to_vec()));
                    return Ok(());
                };
                post(first, Work::Send, segments).and_then(|()| post(id, Work::Send, &overtaken))
            }
            Work::Write(at) if has("skips_the_key_check") => {
                let found = REGIONS.lock().iter().rfind(|region| region.address == at.address).copied();
                post(id, Work::Write(found.unwrap_or(at)), segments)
            }
            work => post(id, work, segments),
        }
    }

    unsafe fn post_recv(&self, id: WorkId, segments: &[Segment]) -> Result<()> {
        // SAFETY: the caller's promise is passed on.
        unsafe { self.inner.post_recv(id, segments) }
    }

    fn disconnect(&self) {
        while has("hangs") {
            std::thread::park();
        }
        self.inner.disconnect();
    }

    fn close(&self) -> Result<()> {
        self.inner.close()
    }
}

fn run_kit() -> ExitCode {
    let shm = inventory::iter::<Entry>().find(|entry| entry.name == "shm").expect("udapl links shm").open;
    udapl_conformance::run(Subject::new("flawed", move |options| {
        Adapter::from_provider("flawed", options, |host| Ok(Box::new(FlawedIa(shm("", host)?))))
    }))
}

fn is_caught(flaw: &str, case: &str, rule: &str) -> Result<(), Failed> {
    let mut kit = Command::new("/proc/self/exe");
    kit.arg(case);
    let sound = String::from_utf8(kit.env(FLAW, "none").output()?.stdout)?;
    if !sound.contains("ok. 1 passed") {
        return Err(format!("the case fails with no flaw:\n{sound}").into());
    }
    let flawed = kit.env(FLAW, flaw).env("UDAPL_KIT_PATIENCE", "1").output()?;
    let report = String::from_utf8(flawed.stdout)?;
    if flawed.status.success() || !report.contains(&format!("rule {rule}: ")) {
        return Err(format!("the kit did not blame {rule}:\n{report}").into());
    }
    Ok(())
}

fn main() -> ExitCode {
    if std::env::var_os(FLAW).is_some() {
        return run_kit();
    }
    let trial =
        |(flaw, case, rule)| Trial::test(format!("a_provider_that_{flaw}_fails"), move || is_caught(flaw, case, rule));
    libtest_mimic::run(&Arguments::from_args(), FLAWS.map(trial).into()).exit_code()
}
