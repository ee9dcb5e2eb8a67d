//! The kit's own test: it must fail providers that are broken on purpose, and name the rule.

use std::process::{Command, ExitCode};
use std::sync::Arc;

use libtest_mimic::{Arguments, Failed, Trial};
use udapl::provider::{
    ConnSink, Entry, Ep, EpConfig, Ia, Listener, ListenerSink, Qp, Region, Request, Rings, Zone, downcast, inventory,
};
use udapl::{Abilities, Access, Adapter, Address, Attributes, Error, Result};
use udapl_conformance::Subject;

/// Set in the runs of the kit that this test starts.
const FLAW: &str = "KIT_TEST_FLAW";

/// Each flaw, a case that must find it, and the rule that the failure must name.
const FLAWS: [(&str, &str, &str); 5] = [
    ("loses_a_doorbell", "sizes::sends_of_any_size_arrive_in_library_memory", "DTO-3"),
    ("reorders_sends", "sizes::every_small_size_arrives", "DTO-3"),
    ("ignores_rights", "protection::each_remote_right_is_enforced", "DTO-7"),
    ("needs_polling", "notifiers::the_descriptor_is_readable_while_triggered", "CNO-6"),
    ("hangs", "queues::a_disconnect_overflows_no_queue", "EVD-13"),
];

fn has(flaw: &str) -> bool {
    std::env::var(FLAW).is_ok_and(|chosen| chosen == flaw)
}

struct FlawedIa(Box<dyn Ia>);

// SAFETY: shm keeps the promises. The flaws move data only between live buffers and regions of the kit's own.
unsafe impl Ia for FlawedIa {
    fn attributes(&self) -> Attributes {
        let mut attributes = self.0.attributes();
        attributes.abilities &= Abilities::ATOMICS;
        attributes
    }

    fn create_zone(&self) -> Result<Arc<dyn Zone>> {
        Ok(Arc::new(FlawedZone(self.0.create_zone()?)))
    }

    fn create_ep(&self, mut config: EpConfig<'_>) -> Result<(Arc<dyn Ep>, Box<dyn Qp>)> {
        config.zone = &*downcast::<FlawedZone>(config.zone)?.0;
        let (ep, inner) = self.0.create_ep(config)?;
        Ok((Arc::new(FlawedEp(ep)), Box::new(FlawedQp { inner, has_receives: false })))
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
        unsafe { self.0.register(address, len, if has("ignores_rights") { Access::all() } else { access }) }
    }
}

struct FlawedQp {
    inner: Box<dyn Qp>,
    has_receives: bool,
}

impl Qp for FlawedQp {
    fn post_requests(&mut self, rings: &mut Rings) -> Result<(), Box<Error>> {
        let (newest, ring) = (rings.requests.posted().wrapping_sub(1), &mut rings.requests);
        if has("loses_a_doorbell") || has("reorders_sends") && newest % 2 == 0 {
            return Ok(());
        }
        if has("reorders_sends") {
            let held = std::mem::take(ring.entry_mut(newest - 1));
            *ring.entry_mut(newest - 1) = std::mem::replace(ring.entry_mut(newest), held);
        }
        self.inner.post_requests(rings)
    }

    fn post_receives(&mut self, rings: &mut Rings) -> Result<(), Box<Error>> {
        self.has_receives = true;
        self.inner.post_receives(rings)
    }

    fn progress(&mut self, rings: &mut Rings) {
        self.inner.progress(rings);
    }

    fn arm(&mut self, rings: &mut Rings) {
        self.inner.arm(rings);
    }

    /// Without this, the adapter's thread does nothing for the connection.
    fn wrapped(&mut self) -> Option<&mut dyn Qp> {
        (!(has("needs_polling") && self.has_receives)).then_some(&mut *self.inner)
    }
}

struct FlawedEp(Arc<dyn Ep>);

impl Ep for FlawedEp {
    fn connect(&self, address: Address, qualifier: u64, private_data: &[u8], sink: ConnSink) -> Result<()> {
        self.0.connect(address, qualifier, private_data, sink)
    }

    fn accept(&self, request: Box<dyn Request>, private_data: &[u8], sink: ConnSink) {
        self.0.accept(request, private_data, sink);
    }

    fn disconnect(&self) {
        while has("hangs") {
            std::thread::park();
        }
        self.0.disconnect();
    }

    fn close(&self) -> Result<()> {
        self.0.close()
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
