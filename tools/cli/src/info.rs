//! `udapl info`.

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::Result;
use serde_json::{Value, json};
use udapl::conf::DatConf;
use udapl::{AdapterOptions, Attributes, Limits, OpenError};

use crate::adapters;
use crate::size::Size;

#[derive(clap::Args)]
pub struct Options {
    /// The adapters to show, which must then all open [default: every one]
    #[arg(value_name = "ADAPTER")]
    adapters: Vec<String>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Print a dat.conf for this host
    #[arg(long, conflicts_with_all = ["json", "adapters"])]
    conf: bool,
}

type Outcome = (String, Result<Attributes, OpenError>);

pub fn run(options: &Options) -> Result<ExitCode> {
    let out = &mut io::stdout().lock();
    if options.conf {
        print_conf(out)?;
        return Ok(ExitCode::SUCCESS);
    }
    let conf = DatConf::load()?;
    let describe = |name: &str| Ok(conf.open(name, &AdapterOptions::default())?.attributes().clone());
    let names = adapters::names(&options.adapters, &conf);
    let outcomes: Vec<Outcome> = names.iter().map(|name| (name.clone(), describe(name))).collect();
    if options.json {
        writeln!(out, "{:#}", to_json(&conf, &outcomes))?;
    } else {
        conf.warnings().iter().for_each(|warning| eprintln!("udapl: warning: {warning}"));
        print_text(out, &outcomes)?;
    }
    let all_well = options.adapters.is_empty() || outcomes.iter().all(|(_, outcome)| outcome.is_ok());
    Ok(if all_well { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn print_conf(out: &mut impl Write) -> io::Result<()> {
    writeln!(out, "# The adapters of this host, from `udapl info --conf`.")?;
    writeln!(out, "# name api threads default library version parameters platform")?;
    // A DAT program may take the first entry that opens, and must not get a fabric that has no other process on it.
    for entry in udapl::discover().iter().filter(|entry| entry.provider() != Some("mock")) {
        if let Err(error) = entry.open(&AdapterOptions::default()) {
            writeln!(out, "# This one does not open now: {}", error.to_string().replace('\n', " "))?;
        }
        writeln!(out, "{entry}")?;
    }
    Ok(())
}

fn print_text(out: &mut impl Write, outcomes: &[Outcome]) -> io::Result<()> {
    // A distribution's dat.conf has dozens of entries that fail for the same few reasons.
    let mut failures: Vec<(String, Vec<&str>)> = Vec::new();
    for (name, outcome) in outcomes {
        match outcome.as_ref().map_err(cause) {
            Ok(attributes) => print_adapter(out, name, attributes)?,
            Err(cause) => match failures.iter_mut().find(|(known, _)| *known == cause) {
                Some((_, names)) => names.push(name),
                None => failures.push((cause, vec![name])),
            },
        }
    }
    if !failures.is_empty() {
        writeln!(out, "These do not open:")?;
    }
    for (cause, names) in failures {
        writeln!(out, "  {}\n      {}", names.join(", "), cause.replace('\n', "\n      "))?;
    }
    Ok(())
}

/// The error without the adapter's name, which stands above it.
fn cause(error: &OpenError) -> String {
    match error {
        OpenError::Unsupported { why, .. } => why.clone(),
        other => other.to_string(),
    }
}

fn print_adapter(out: &mut impl Write, name: &str, attributes: &Attributes) -> io::Result<()> {
    let Attributes { provider, device, vendor, address, limits, .. } = attributes;
    let Limits { max_endpoints, max_events, max_depth, max_shared_depth, max_segments, .. } = limits;
    let Limits { max_reads_in, max_reads_out, max_request_data, max_accept_data, max_reject_data, .. } = limits;
    let [message, mtu, region] = [limits.max_message.into(), limits.mtu.into(), limits.max_region].map(Size);
    let region = if region.0 == u64::MAX { "unlimited".into() } else { region.to_string() };
    writeln!(
        out,
        "{name}: opens
  provider      {provider}, on {device} ({vendor})
  address       {address}
  abilities     {}
  sizes         message {message}, datagram {mtu}, region {region}, {max_segments} segments
  queues        {max_endpoints} endpoints, depth {max_depth}, shared depth {max_shared_depth}, {max_events} events
  reads         {max_reads_in} in, {max_reads_out} out, {} segments
  private data  request {max_request_data} B, accept {max_accept_data} B, reject {max_reject_data} B
",
        abilities(attributes).join(", ").replace('_', " "),
        limits.max_read_segments,
    )
}

fn abilities(attributes: &Attributes) -> Vec<String> {
    attributes.abilities.iter_names().map(|(name, _)| name.to_lowercase()).collect()
}

fn to_json(conf: &DatConf, outcomes: &[Outcome]) -> Value {
    let warnings =
        conf.warnings().iter().map(|warning| json!({"line": warning.line, "cause": warning.cause.to_string()}));
    json!({
        "dat_conf": conf.path().map(|path| path.display().to_string()),
        "warnings": warnings.collect::<Value>(),
        "adapters": outcomes.iter().map(adapter_to_json).collect::<Value>(),
    })
}

fn adapter_to_json((name, outcome): &Outcome) -> Value {
    let attributes = match outcome {
        Ok(attributes) => attributes,
        Err(error) => return json!({"name": name, "opens": false, "error": error.to_string()}),
    };
    let limits = &attributes.limits;
    json!({
        "name": name,
        "opens": true,
        "provider": attributes.provider,
        "device": attributes.device,
        "vendor": attributes.vendor,
        "address": attributes.address.to_string(),
        "abilities": abilities(attributes),
        "limits": {
            "max_endpoints": limits.max_endpoints,
            "max_events": limits.max_events,
            "max_depth": limits.max_depth,
            "max_shared_depth": limits.max_shared_depth,
            "max_segments": limits.max_segments,
            "max_read_segments": limits.max_read_segments,
            "max_message": limits.max_message,
            "mtu": limits.mtu,
            "max_region": limits.max_region,
            "max_reads_in": limits.max_reads_in,
            "max_reads_out": limits.max_reads_out,
            "max_request_data": limits.max_request_data,
            "max_accept_data": limits.max_accept_data,
            "max_reject_data": limits.max_reject_data,
        },
    })
}
