//! Medians against message size, as SVG with both axes logarithmic.

use std::fmt::Write;
use std::path::Path;

use anyhow::Result;

use crate::comparison::Comparison;
use crate::plan::size_name;

/// The contenders that are drawn, with their colours.
const LINES: [(&str, &str); 6] = [
    ("Rust, library memory", "#0b62d6"),
    ("C, heap", "#7fb2f0"),
    ("UCX tag on its memory", "#8c3b0b"),
    ("UCX tag", "#d9661f"),
    ("UCX am", "#e8b04a"),
    ("libfabric", "#3a9b57"),
];
/// The plotting area's left, right, top and bottom.
const FRAME: [f64; 4] = [60.0, 580.0, 40.0, 340.0];

pub fn draw_all(results: &[Comparison], folder: &Path) -> Result<()> {
    for (plot, title) in [("latency", "shm ping-pong, lower is better"), ("bandwidth", "shm stream, higher is better")]
    {
        let mut points: Vec<_> =
            results.iter().filter_map(|row| row.point.filter(|at| at.0 == plot).map(|at| (at.1, row))).collect();
        // Of a size's two placements, the near one comes first and is drawn.
        points.dedup_by_key(|(size, _)| *size);
        if points.len() > 1 {
            std::fs::write(folder.join(format!("{plot}.svg")), draw(title, &points)?)?;
        }
    }
    Ok(())
}

fn draw(title: &str, points: &[(usize, &Comparison)]) -> Result<String> {
    let [left, right, top, bottom] = FRAME;
    let decades = points.iter().flat_map(|(_, row)| &row.series).map(|series| series.median().log10());
    let (low, high) = decades.fold((f64::MAX, f64::MIN), |(low, high), at| (low.min(at.floor()), high.max(at.ceil())));
    let (first, last) = ((points[0].0 as f64).ln(), (points[points.len() - 1].0 as f64).ln());
    let x = |size: usize| left + (right - left) * ((size as f64).ln() - first) / (last - first);
    let y = |value: f64| bottom - (bottom - top) * (value.log10() - low) / (high - low);

    let mut svg = String::from(
        r#"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 780 380" font-family="sans-serif" font-size="12">"#,
    );
    writeln!(svg, r#"<rect width="780" height="380" fill="white"/>"#)?;
    writeln!(svg, r#"<text x="{left}" y="22" font-size="14">{title} ({})</text>"#, points[0].1.unit)?;
    for value in (low as i32..=high as i32).map(|decade| 10f64.powi(decade)) {
        writeln!(svg, r##"<path d="M{left} {:.1}H{right}" stroke="#ddd"/>"##, y(value))?;
        writeln!(svg, r#"<text x="{}" y="{:.1}" text-anchor="end">{value}</text>"#, left - 8.0, y(value) + 4.0)?;
    }
    for (size, _) in points {
        writeln!(
            svg,
            r#"<text x="{:.1}" y="{}" text-anchor="middle">{}</text>"#,
            x(*size),
            bottom + 20.0,
            size_name(*size)
        )?;
    }
    for (index, (name, colour)) in LINES.into_iter().enumerate() {
        let line =
            points.iter().filter_map(|(size, row)| Some(format!("{:.1},{:.1}", x(*size), y(row.find(name)?.median()))));
        let (line, key) = (line.collect::<Vec<_>>().join(" "), top + 20.0 * index as f64);
        writeln!(svg, r#"<polyline points="{line}" fill="none" stroke="{colour}" stroke-width="2"/>"#)?;
        writeln!(svg, r#"<path d="M{} {key}h18" stroke="{colour}" stroke-width="3"/>"#, right + 20.0)?;
        writeln!(svg, r#"<text x="{}" y="{}">{}</text>"#, right + 44.0, key + 4.0, name)?;
    }
    Ok(svg + "</svg>\n")
}
