//! The plots of time against size.

use std::ops::Range;

use anyhow::Result;
use plotters::prelude::*;

use super::report::{Series, Size};

pub(super) const SIZES_BETWEEN_HOSTS: [Size; 6] = [
    ("8 B", 8),
    ("1 KiB", 1 << 10),
    ("16 KiB", 16 << 10),
    ("256 KiB", 256 << 10),
    ("2 MiB", 2 << 20),
    ("16 MiB", 16 << 20),
];

/// The all-reduces and all-gathers among the rows of the suite `hosts`.
pub(super) fn between_hosts(rows: &str) -> Result<String> {
    let series = |row: &str| {
        let cells: Vec<_> = row.split('|').map(str::trim).collect();
        let [_, name @ ("`all_reduce`" | "`all_gather`"), delay, times @ .., _] = &cells[..] else {
            return None;
        };
        let times = times.iter().map(|cell| cell.split(' ').next()?.parse().ok());
        Some(Series {
            name: format!("{name}, {delay} one way"),
            times: times.collect::<Option<_>>()?,
        })
    };
    let series: Vec<_> = rows.lines().filter_map(series).collect();
    anyhow::ensure!(!series.is_empty(), "the suite has printed no row to plot");
    draw("16 hosts at 1 Gbit/s", SIZES_BETWEEN_HOSTS, "Milliseconds", 1.0..1e3, series.iter())
}

/// Time against size, both on logarithmic scales.
pub(super) fn draw<'a>(
    title: &str,
    sizes: [Size; 6],
    unit: &str,
    times: Range<f64>,
    series: impl Iterator<Item = &'a Series>,
) -> Result<String> {
    const COLOURS: [RGBColor; 7] = [
        RGBColor(230, 159, 0),
        RGBColor(213, 94, 0),
        RGBColor(0, 114, 178),
        RGBColor(86, 180, 233),
        RGBColor(0, 158, 115),
        RGBColor(204, 121, 167),
        RGBColor(110, 110, 110),
    ];
    let mut svg = String::new();
    {
        let area = SVGBackend::with_string(&mut svg, (740, 440)).into_drawing_area();
        area.fill(&WHITE)?;
        let bits = sizes.map(|(_, size)| size.ilog2());
        let mut chart = ChartBuilder::on(&area)
            .caption(title, ("sans-serif", 22))
            .margin(20)
            .margin_right(40)
            .x_label_area_size(30)
            .y_label_area_size(70)
            .build_cartesian_2d(
                (bits[0]..bits[5]).with_key_points(bits.into()),
                times.log_scale(),
            )?;
        let name = |at: &u32| {
            sizes.iter().find(|(_, size)| size.ilog2() == *at).map_or("", |size| size.0).to_owned()
        };
        chart
            .configure_mesh()
            .light_line_style(WHITE)
            .label_style(("sans-serif", 15))
            .x_label_formatter(&name)
            .y_label_formatter(&|time| format!("{}", (time * 10.0).round() / 10.0))
            .y_desc(unit)
            .draw()?;
        for (Series { name, times }, colour) in series.zip(COLOURS) {
            let style = colour.stroke_width(2);
            chart
                .draw_series(LineSeries::new(bits.into_iter().zip(times.iter().copied()), style))?
                .label(name.replace('`', ""))
                .legend(move |(x, y)| PathElement::new([(x, y), (x + 20, y)], style));
        }
        chart
            .configure_series_labels()
            .position(SeriesLabelPosition::LowerRight)
            .label_font(("sans-serif", 15))
            .background_style(WHITE)
            .draw()?;
        area.present()?;
    }
    Ok(svg)
}
