//! Draws the dashboard.

use std::collections::VecDeque;

use firesteel_engine::Status;
use firesteel_platform::PoolStatus;
use firesteel_proto::{ByteSize, lock};
use ratatui::Frame;
use ratatui::layout::Constraint::{Fill, Length};
use ratatui::layout::{Layout, Rect};
use ratatui::style::{Color, Style, Stylize};
use ratatui::text::Line;
use ratatui::widgets::{Block, BorderType, Paragraph, Row, Sparkline, Table, TableState};

use super::survey::{Board, History};

const KEYS: &str = "↑↓ choose   enter shell   s snapshot   f fork   d delete   q quit";
const MOST_POOLS: usize = 4;

/// Text that a guest or a stranger may have written, with nothing left that a terminal would act on.
fn harmless(text: &str) -> String {
    console::strip_ansi_codes(text).replace('\t', "    ").replace(char::is_control, "")
}

fn frame_of(title: &str) -> Block<'static> {
    let block = Block::bordered().border_type(BorderType::Rounded).border_style(Color::DarkGray);
    block.title(format!(" {} ", harmless(title)).bold().fg(Color::Reset))
}

fn figures(history: Option<&History>) -> [String; 2] {
    let cpu = history.and_then(|it| it.cpu.back()).map(|it| format!("{it}%"));
    let memory = history.and_then(|it| it.memory.back()).map(|&it| ByteSize(it).to_string());
    [cpu, memory].map(|it| it.unwrap_or("-".into()))
}

fn draw_vms(frame: &mut Frame, area: Rect, board: &mut Board) {
    let rows = board.rows.iter().map(|row| {
        let (vm, [cpu, memory]) =
            (&row.record, figures(board.histories.get(row.record.id.as_str())));
        let color = match vm.status {
            Status::Running => Color::Green,
            Status::Paused | Status::Asleep => Color::Yellow,
            _ => Color::DarkGray,
        };
        let [name, image] = [format!("{}{}", row.branches, vm.name()), vm.spec.image.name.clone()]
            .map(|it| Line::from(harmless(&it)));
        Row::new([
            name,
            vm.status.name().fg(color).into(),
            image,
            Line::from(cpu).right_aligned(),
            Line::from(memory).right_aligned(),
        ])
    });
    let [cpu, memory] = ["CPU", "MEMORY"].map(|it| Line::from(it).right_aligned());
    let table = Table::new(rows, [Fill(3), Length(8), Fill(2), Length(5), Length(10)])
        .header(Row::new(["NAME".into(), "STATUS".into(), "IMAGE".into(), cpu, memory]).bold())
        .row_highlight_style(Style::new().reversed())
        .block(frame_of(&format!("VMs: {}", board.rows.len())));
    let mut state = TableState::new().with_offset(board.visible.start).with_selected(board.at);
    frame.render_stateful_widget(table, area, &mut state);
    board.visible = state.offset()..state.offset() + usize::from(area.height);
}

fn draw_graph(
    frame: &mut Frame,
    area: Rect,
    title: &str,
    samples: Option<&VecDeque<u64>>,
    least_top: u64,
    color: Color,
) {
    let newest = samples.into_iter().flatten().rev().take(area.width.saturating_sub(2).into());
    let shown = Vec::from_iter(Vec::from_iter(newest.copied()).into_iter().rev());
    let top = shown.iter().copied().fold(least_top, u64::max);
    frame.render_widget(
        Sparkline::default().data(shown).max(top).fg(color).block(frame_of(title)),
        area,
    );
}

fn pool_line(PoolStatus { template, size, ready, error }: &PoolStatus) -> Line<'static> {
    let ready = ready.map_or("?".into(), |it| it.to_string());
    harmless(&format!(
        "{template}  {ready} of {size} ready  {}",
        error.as_deref().unwrap_or_default()
    ))
    .into()
}

pub fn draw(frame: &mut Frame, board: &mut Board) {
    let pools_height =
        if board.pools.is_empty() { 0 } else { board.pools.len().min(MOST_POOLS) as u16 + 2 };
    let [top, pools, log, status] =
        Layout::vertical([Fill(3), Length(pools_height), Fill(2), Length(2)]).areas(frame.area());
    let [vms, graphs] = Layout::horizontal([Fill(2), Fill(1)]).areas(top);
    let [cpu_area, memory_area] = Layout::vertical([Fill(1); 2]).areas(graphs);
    draw_vms(frame, vms, board);

    let chosen = board.chosen().map(|it| &it.record);
    let history = chosen.and_then(|vm| board.histories.get(vm.id.as_str()));
    let [cpu, memory] = figures(history);
    draw_graph(frame, cpu_area, &format!("CPU {cpu}"), history.map(|it| &it.cpu), 100, Color::Cyan);
    draw_graph(
        frame,
        memory_area,
        &format!("Memory {memory}"),
        history.map(|it| &it.memory),
        16 << 20,
        Color::Magenta,
    );

    let lines = Vec::from_iter(board.pools.iter().map(pool_line));
    frame.render_widget(
        Paragraph::new(lines).block(frame_of(&format!("Pools: {}", board.pools.len()))),
        pools,
    );

    let text = String::from_utf8_lossy(&lock(&board.log)).into_owned();
    // Of a line that is drawn again and again, the last form counts.
    let last = text
        .lines()
        .rev()
        .take(log.height.saturating_sub(2).into())
        .flat_map(|it| it.rsplit('\r').next());
    let lines =
        Vec::from_iter(Vec::from_iter(last).into_iter().rev().map(|it| Line::from(harmless(it))));
    frame.render_widget(
        Paragraph::new(lines)
            .block(frame_of(&format!("Log of {}", chosen.map_or("-", |vm| vm.name())))),
        log,
    );
    frame.render_widget(
        Paragraph::new(vec![harmless(&board.message).bold().into(), KEYS.dark_gray().into()]),
        status,
    );
}
