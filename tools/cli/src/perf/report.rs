//! The table, a row at a time, or the JSON at the end.

use std::io::{self, Write};

use serde_json::{Value, json};
use udapl::Adapter;

use super::case::Case;
use super::initiator::Measurement;
use crate::size::Size;

pub struct Report<'a> {
    adapter: &'a Adapter,
    json: bool,
    results: Vec<Value>,
    /// The figures so far of the row to come.
    cells: [Option<f64>; 4],
    started: bool,
}

impl<'a> Report<'a> {
    pub fn new(adapter: &'a Adapter, json: bool) -> Self {
        Self { adapter, json, results: Vec::new(), cells: [None; 4], started: false }
    }

    pub fn add(&mut self, case: &Case, measurement: Measurement, next: Option<&Case>) -> io::Result<()> {
        let seconds = measurement.elapsed.as_secs_f64();
        let mut result = json!({
            "op": case.operation.name(),
            "mode": case.mode.name(),
            "size": case.size,
            "iterations": measurement.iterations,
            "seconds": seconds,
        });
        if let Some(latency) = measurement.latency {
            result["median_ns"] = latency.median.into();
            result["p99_ns"] = latency.p99.into();
            result["mean_ns"] = latency.mean.into();
            self.cells[..2].copy_from_slice(&[Some(latency.median / 1e3), Some(latency.p99 / 1e3)]);
        } else {
            let rate = measurement.iterations as f64 / seconds;
            let bandwidth = rate * f64::from(case.size);
            result["window"] = case.window.into();
            result["messages_per_second"] = rate.into();
            result["bytes_per_second"] = bandwidth.into();
            self.cells[2..].copy_from_slice(&[Some(rate), Some(bandwidth / 1e6)]);
        }
        self.results.push(result);
        let row_goes_on = next.is_some_and(|next| (next.operation, next.size) == (case.operation, case.size));
        if self.json || row_goes_on { Ok(()) } else { self.print_row(case) }
    }

    fn print_row(&mut self, case: &Case) -> io::Result<()> {
        let print = |operation: &str, size: &str, [median, p99, rate, bandwidth]: [String; 4]| {
            writeln!(io::stdout(), "{operation:<6}{size:>10}{median:>13}{p99:>13}{rate:>14}{bandwidth:>12}")
        };
        if !std::mem::replace(&mut self.started, true) {
            writeln!(
                io::stdout(),
                "Adapter {}, provider {}\n",
                self.adapter.name(),
                self.adapter.attributes().provider
            )?;
            print("op", "size", ["median µs", "99% µs", "messages/s", "MB/s"].map(String::from))?;
        }
        let cell = |figure: Option<f64>, decimals| figure.map_or("-".into(), |figure| format!("{figure:.decimals$}"));
        let [median, p99, rate, bandwidth] = std::mem::take(&mut self.cells);
        let cells = [cell(median, 3), cell(p99, 3), cell(rate, 0), cell(bandwidth, 2)];
        print(case.operation.name(), &Size(case.size.into()).to_string(), cells)
    }

    /// Call it only when both sides have passed all their checks.
    pub fn finish(self) -> io::Result<()> {
        if !self.json {
            return writeln!(
                io::stdout(),
                "\nThe data was verified. Latency is half a round trip for send and write, and the whole of a read."
            );
        }
        let (adapter, provider) = (self.adapter.name(), &self.adapter.attributes().provider);
        let report = json!({"adapter": adapter, "provider": provider, "verified": true, "results": self.results});
        writeln!(io::stdout(), "{report:#}")
    }
}
