//! The checks of one adapter: that it opens, and that it moves data.

use udapl::conf::DatConf;
use udapl::{Adapter, OpenError};

use super::finding::Finding;
use crate::perf;

/// How the entries that distributions ship begin, and the devices and interfaces that they name, less their numbers.
const STOCK_PREFIX: &str = "ofa-v2-";
const STOCK_DEVICES: [&str; 11] =
    ["mlx4_", "mlx5_", "mthca", "hfi1_", "ipath", "qib", "ehca", "scif", "mic", "ib", "eth"];

pub fn check(adapter: &Adapter) -> Finding {
    let (name, attributes) = (adapter.name(), adapter.attributes());
    match perf::loopback(adapter) {
        Ok(()) => {
            let (address, mtu) = (attributes.address, attributes.limits.mtu);
            Finding::ok(name, format!("send, write and read verified at {address}, MTU {mtu}"))
        }
        Err(error) => {
            let fix = format!("mend any problem above, then read the log of `udapl -vv perf {name}`");
            Finding::from_error(name, format!("it opens, but the loopback transfer failed: {error}"), fix)
        }
    }
}

pub fn failed_open(name: &str, error: &OpenError, conf: &DatConf) -> Finding {
    let Some((path, entry)) = conf.path().zip(conf.entries().find(|entry| entry.name == name)) else {
        return Finding::from_error(name, error, format!("read the log of `udapl -vv info {name}`"));
    };
    let subject = format!("{name} ({}, line {})", path.display(), entry.line);
    let mut finding = Finding::from_error(&subject, error, "correct or remove the entry");
    if matches!(error, OpenError::NoSuchDevice { .. } | OpenError::NoSuchInterface { .. }) {
        finding.fix = finding.fix.map(|fix| format!("correct the name in the entry, or remove the entry; {fix}"));
    }
    finding
}

/// Whether `name` is an unedited entry of a distribution's file, which lists every common card, for a card that is
/// not here.
pub fn is_for_other_hardware(name: &str, error: &OpenError, conf: &DatConf) -> bool {
    let is_stock = |parameters: &str| {
        let device = parameters.split([' ', ':']).next().unwrap_or_default();
        STOCK_DEVICES.contains(&device.trim_end_matches(|c: char| c.is_ascii_digit()))
    };
    // The host's checks speak of missing libraries and providers, if there is a device that needs them.
    let is_absent = matches!(
        error,
        OpenError::NoSuchDevice { .. }
            | OpenError::NoSuchInterface { .. }
            | OpenError::NoRdmaDevice { .. }
            | OpenError::Unsupported { .. }
            | OpenError::NotBuiltIn { .. }
            | OpenError::LibraryMissing { .. }
    );
    is_absent
        && name.starts_with(STOCK_PREFIX)
        && conf.entries().any(|entry| entry.name == name && is_stock(&entry.parameters))
}
