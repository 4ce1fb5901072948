//! A report as a chart: a panel for each test, with a line for each transport over the message sizes.

use anyhow::Result;
use plotters::prelude::*;

use super::case::{Test, size_text};
use super::report::{Report, Summary};

const PANEL: (u32, u32) = (800, 400);

/// Round trips are drawn by their mean time, and the rest by their headline figure.
fn point(summary: &Summary) -> (f64, f64) {
    let time = summary.latency.as_ref().map(|latency| latency.mean_us);
    (f64::from(summary.case.size).log2(), time.unwrap_or(summary.case.headline(summary.per_second)))
}

pub fn draw(report: &Report) -> Result<String> {
    let mut tests: Vec<Test> = report.cases.iter().map(|case| case.test).collect();
    tests.dedup();
    let mut svg = String::new();
    {
        let page =
            SVGBackend::with_string(&mut svg, (PANEL.0, PANEL.1 * tests.len() as u32)).into_drawing_area();
        page.fill(&WHITE)?;
        for (test, panel) in tests.iter().zip(page.split_evenly((tests.len(), 1))) {
            let lines = report.results.iter().map(|column| {
                (
                    column.transport,
                    column.tests.iter().filter(|summary| summary.case.test == *test).collect::<Vec<_>>(),
                )
            });
            let points: Vec<_> =
                lines.clone().flat_map(|(_, line)| line).map(point).filter(|point| point.1 > 0.0).collect();
            let bounds = |pick: fn(&(f64, f64)) -> f64| {
                points.iter().map(pick).fold(None, |bounds: Option<(f64, f64)>, value| {
                    Some(bounds.map_or((value, value), |(least, most)| (least.min(value), most.max(value))))
                })
            };
            let (Some(sizes), Some(values)) = (bounds(|point| point.0), bounds(|point| point.1)) else {
                continue;
            };
            let mut chart = ChartBuilder::on(&panel)
                .margin(20)
                .x_label_area_size(45)
                .y_label_area_size(75)
                .build_cartesian_2d(
                sizes.0 - 0.5..sizes.1 + 0.5,
                (values.0 / 2.0..values.1 * 2.0).log_scale(),
            )?;
            let timed = if *test == Test::Datagram {
                "mean datagram round trip (us)"
            } else {
                "mean round trip (us)"
            };
            let size = |power: &f64| {
                if power.fract() == 0.0 && *power >= 0.0 {
                    size_text(1 << *power as u32)
                } else {
                    String::new()
                }
            };
            let mut mesh = chart.configure_mesh();
            mesh.max_light_lines(0)
                .x_desc("message size")
                .x_label_formatter(&size)
                .y_label_formatter(&|value| format!("{}", *value as f32));
            mesh.y_desc(if test.has_latency() { timed } else { test.figure() }).draw()?;
            for (index, (transport, line)) in lines.enumerate().filter(|(_, (_, line))| !line.is_empty()) {
                let style = Palette99::pick(index).stroke_width(2);
                let notes =
                    if line.iter().all(|summary| summary.notes.is_empty()) { "" } else { " (see the notes)" };
                chart
                    .draw_series(LineSeries::new(line.into_iter().map(point), style).point_size(3))?
                    .label(format!("{transport}{notes}"))
                    .legend(move |(x, y)| PathElement::new([(x, y), (x + 20, y)], style));
            }
            chart
                .configure_series_labels()
                .position(SeriesLabelPosition::UpperLeft)
                .background_style(WHITE)
                .draw()?;
        }
        page.present()?;
    }
    Ok(svg)
}
