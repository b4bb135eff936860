#include <tensordict/core/io/json.h>
#include <tensordict/models/train/run/history.h>
#include <tensordict/models/train/run/plot.h>

#include <spdlog/fmt/fmt.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <set>

namespace tensordict::detail {
namespace {

constexpr double kWidth = 760;
constexpr auto kColours =
    std::to_array({"#1f77b4", "#d95f02", "#1b9e77", "#7570b3", "#e7298a", "#66a61e", "#a6761d", "#666666"});

using Curve = std::vector<CurvePoint>;

struct Line {
  Curve points;
  std::string colour;
  bool dots;
  bool faint = false;
  std::string legend{};
  std::vector<Estimate> band{};  // at each point, if they are means
};

struct Panel {
  std::string name;
  std::vector<Line> lines{};
  const char* across = "step";
};

/// Maps values from `low` to `high` onto the pixels from `from` to `to`.
struct Axis {
  double low, high, from, to;
  bool logarithmic = false;

  double pixel(double value) const {
    const double share = logarithmic ? std::log(value / low) / std::log(high / low) : (value - low) / (high - low);
    return from + share * (to - from);
  }

  std::vector<double> ticks(double least_gap, int most) const {
    std::vector<double> values;
    if (logarithmic) {
      const int first = static_cast<int>(std::ceil(std::log10(low)));
      const int last = static_cast<int>(std::floor(std::log10(high)));
      for (int power = first; power <= last; power += (last - first) / (most + 1) + 1)
        values.push_back(std::pow(10.0, power));
      return values;
    }
    const double rough = std::max((high - low) / most, least_gap);
    const double unit = std::pow(10.0, std::floor(std::log10(rough)));
    const double gap = unit * (rough <= unit ? 1 : rough <= 2 * unit ? 2 : rough <= 5 * unit ? 5 : 10);
    for (auto count = static_cast<int64_t>(std::ceil(low / gap)); static_cast<double>(count) * gap <= high; ++count) {
      values.push_back(static_cast<double>(count) * gap);
    }
    return values;
  }
};

std::string escape_xml(std::string_view text) {
  std::string escaped;
  for (const char letter : text) {
    if (letter == '<' || letter == '>' || letter == '&') {
      escaped += fmt::format("&#{};", static_cast<int>(letter));
    } else {
      escaped += static_cast<unsigned char>(letter) < ' ' ? ' ' : letter;
    }
  }
  return escaped;
}

/// Its finite values, averaged over runs of steps so that there are a few hundred points at most.
Curve thinned(Curve curve) {
  std::erase_if(curve, [](const CurvePoint& point) { return !(std::abs(point.value) < 1e100); });
  const std::size_t run = curve.size() / 300 + 1;
  Curve points;
  for (std::size_t start = 0; start < curve.size(); start += run) {
    const std::size_t stop = std::min(start + run, curve.size());
    double sum = 0;
    for (std::size_t i = start; i < stop; ++i) sum += curve[i].value;
    points.push_back({curve[stop - 1].step, sum / static_cast<double>(stop - start)});
  }
  return points;
}

void count_in_frames(Curve& points, const Curve& frames) {
  for (CurvePoint& point : points) {
    const double count =
        std::ranges::lower_bound(frames.begin(), frames.end() - 1, point.step, {}, &CurvePoint::step)->value;
    point.step = count >= 1 && count < 1e18 ? static_cast<int64_t>(count) : 1;
  }
}

/// `curve` covers `step`.
double interpolate(const Curve& curve, int64_t step) {
  const auto after = std::ranges::lower_bound(curve, step, {}, &CurvePoint::step);
  if (after == curve.end()) return curve.back().value;
  if (after == curve.begin() || after->step == step) return after->value;
  const CurvePoint& before = *(after - 1);
  return std::lerp(before.value, after->value,
                   static_cast<double>(step - before.step) / static_cast<double>(after->step - before.step));
}

/// Gives `line` the mean of `curves` and its band, as far as all of them reach. None is empty.
void average_into(Line& line, const std::vector<Curve>& curves) {
  for (const CurvePoint& point : *std::ranges::max_element(curves, {}, [](const Curve& one) { return one.size(); })) {
    std::vector<double> values;
    for (const Curve& curve : curves) {
      if (curve.front().step <= point.step && point.step <= curve.back().step)
        values.push_back(interpolate(curve, point.step));
    }
    if (values.size() < curves.size()) continue;
    const Estimate estimate = estimate_mean(values);
    line.points.push_back({point.step, estimate.mean});
    if (curves.size() > 1) line.band.push_back(estimate);
  }
}

Axis value_axis(const Panel& panel, const Curve& points, double bottom, double top) {
  auto [least, most] = std::ranges::minmax(points, {}, &CurvePoint::value);
  if (least.value > 0 && most.value > 100 * least.value)
    return {least.value / 1.3, most.value * 1.3, bottom, top, true};
  // The band of two or three runs can be so wide that it would flatten their mean.
  const double room = most.value > least.value ? (most.value - least.value) / 4 : HUGE_VAL;
  const double floor = least.value - room;
  const double ceiling = most.value + room;
  for (const Line& line : panel.lines) {
    for (const Estimate& estimate : line.band) {
      least.value = std::clamp(estimate.low, floor, least.value);
      most.value = std::clamp(estimate.high, most.value, ceiling);
    }
  }
  const double margin = std::max({(most.value - least.value) * 0.05, std::abs(most.value) * 1e-3, 1e-9});
  return {least.value - margin, most.value + margin, bottom, top};
}

std::string svg_text(double x, double y, std::string_view anchor, std::string_view text, std::string_view more = "") {
  return fmt::format("<text x=\"{:.1f}\" y=\"{:.1f}\" text-anchor=\"{}\"{}>{}</text>\n", x, y, anchor, more,
                     escape_xml(repair_utf8(std::string(text))));
}

std::string draw_band(const Line& line, const Axis& x, const Axis& y) {
  constexpr double kFarOutside = 1e5;
  if (line.band.empty()) return {};
  std::string outline;
  const auto add = [&](std::size_t i, double value) {
    const double down = y.logarithmic && value <= 0 ? y.from : std::clamp(y.pixel(value), -kFarOutside, kFarOutside);
    outline += fmt::format("{:.1f},{:.1f} ", x.pixel(static_cast<double>(line.points[i].step)), down);
  };
  for (std::size_t i = 0; i < line.band.size(); ++i) add(i, line.band[i].high);
  for (std::size_t i = line.band.size(); i-- > 0;) add(i, line.band[i].low);
  // An inner picture cuts off what lies outside it. The band of a single point shows as a bar.
  return fmt::format(R"(<svg x="{0}" y="{1}" width="{2}" height="{3}" viewBox="{0} {1} {2} {3}"><polygon points="{4}" )"
                     R"(fill="{5}" fill-opacity="{6}" stroke="{5}" stroke-width="{7}"/></svg>)"
                     "\n",
                     x.from, y.to, x.to - x.from + 2, y.from - y.to, outline, line.colour, line.faint ? 0.1 : 0.2,
                     line.band.size() == 1 ? 1.6 : 0);
}

std::string draw_line(const Line& line, const Axis& x, const Axis& y) {
  std::string points;
  std::string marks;
  for (const CurvePoint& point : line.points) {
    const double across = x.pixel(static_cast<double>(point.step));
    points += fmt::format("{:.1f},{:.1f} ", across, y.pixel(point.value));
    if (!line.dots && line.points.size() > 1) continue;
    marks += fmt::format("<circle cx=\"{:.1f}\" cy=\"{:.1f}\" r=\"3\" fill=\"{}\"/>\n", across, y.pixel(point.value),
                         line.colour);
  }
  return fmt::format("<polyline points=\"{}\" fill=\"none\" stroke=\"{}\" stroke-width=\"1.6\" opacity=\"{}\"/>\n{}",
                     points, line.colour,
                     !line.faint         ? 1
                     : line.band.empty() ? 0.35
                                         : 0.6,
                     marks);
}

/// Fills the box with the given corner and size.
std::string draw_panel(const Panel& panel, double box_left, double box_top, double width, double height) {
  const double left = box_left + 70;
  const double right = box_left + width - 30;
  const double top = box_top + 24;
  const double bottom = box_top + height - 50;
  const int ticks = width < kWidth ? 4 : 7;
  Curve all;
  for (const Line& line : panel.lines) all.insert(all.end(), line.points.begin(), line.points.end());
  const Axis x{0, static_cast<double>(std::ranges::max(all, {}, &CurvePoint::step).step), left, right};
  const Axis y = value_axis(panel, all, bottom, top);

  std::string svg;
  for (const double tick : y.ticks(0, ticks)) {
    svg += fmt::format("<path d=\"M{} {:.1f}H{}\" stroke=\"#e2e2e2\"/>\n", left, y.pixel(tick), right);
    svg += svg_text(left - 8, y.pixel(tick) + 4, "end", fmt::format("{:.6g}", tick));
  }
  for (const double tick : x.ticks(1, ticks)) {
    svg += fmt::format("<path d=\"M{:.1f} {}v5\" stroke=\"#666\"/>\n", x.pixel(tick), bottom);
    svg += svg_text(x.pixel(tick), bottom + 20, "middle", fmt::format("{:.0f}", tick));
  }
  svg += fmt::format("<path d=\"M{} {}V{}H{}\" fill=\"none\" stroke=\"#666\"/>\n", left, top, bottom, right);
  svg += svg_text(left, top - 12, "start", panel.name + (y.logarithmic ? " (log scale)" : ""));
  svg += svg_text((left + right) / 2, bottom + 38, "middle", panel.across);
  // A small panel has no room for its legend beside its name.
  double across = right;
  const bool ends_high = y.pixel(panel.lines[0].points.back().value) < (top + bottom) / 2;
  double down = width == kWidth ? top - 12 : ends_high ? bottom - 24 : top + 12;
  for (const Line& line : panel.lines) svg += draw_band(line, x, y);
  for (const Line& line : panel.lines) svg += draw_line(line, x, y);
  for (const Line& line : panel.lines) {
    if (line.legend.empty()) continue;
    svg += svg_text(across, down, "end", line.legend,
                    fmt::format(R"( fill="{}" stroke="white" stroke-width="3" paint-order="stroke")", line.colour));
    width < kWidth ? down += 16 : across -= 150;
  }
  return svg;
}

/// The first panel spans the page, and the others follow in two columns. `heading` takes up `top` pixels.
std::string draw_page(const std::string& heading, double top, std::vector<Panel> panels) {
  constexpr double kLarge = 398;
  constexpr double kSmall = 230;
  for (Panel& panel : panels) std::erase_if(panel.lines, [](const Line& line) { return line.points.empty(); });
  std::erase_if(panels, [](const Panel& panel) { return panel.lines.empty(); });
  std::string body = panels.empty() ? "" : draw_panel(panels[0], 0, top, kWidth, kLarge);
  double bottom = top + kLarge;
  for (std::size_t i = 1; i < panels.size(); ++i) {
    if (i % 2 == 1) bottom += kSmall;
    body += draw_panel(panels[i], i % 2 == 1 ? 0 : kWidth / 2, bottom - kSmall, kWidth / 2, kSmall);
  }
  return fmt::format(R"(<svg xmlns="http://www.w3.org/2000/svg" width="{0}" height="{1}" viewBox="0 0 {0} {1}" )"
                     R"(font-family="sans-serif" font-size="13" fill="#222">)"
                     "\n<rect width=\"{0}\" height=\"{1}\" fill=\"white\"/>\n{2}{3}</svg>\n",
                     kWidth, bottom, heading, body);
}

/// What a panel draws: a step's NAME beside an evaluation's val_NAME, or a step's train_NAME beside its NAME.
std::array<std::string, 3> curves_of(const Panel& panel) {
  return {"train_" + panel.name, panel.name, "val_" + panel.name};
}

/// An empty panel for each name and its twins, with the loss and the return first.
std::vector<Panel> panels_for(const std::vector<const History*>& histories) {
  std::set<std::string> names;
  for (const History* history : histories) {
    for (const auto& [name, curve] : *history) {
      const bool is_twin = name.starts_with("val_") || name.starts_with("train_");
      names.insert(is_twin ? name.substr(name.find('_') + 1) : name);
    }
  }
  for (const char* unplotted : {"loss", "return", "lr", "grad_norm", "step_ms", "frames"}) names.erase(unplotted);
  std::vector<Panel> panels{{"loss"}, {"return"}};
  for (const std::string& name : names) panels.push_back({name});
  return panels;
}

/// After those of the list, hues that are a golden angle apart.
std::string colour_at(std::size_t index) {
  if (index < kColours.size()) return kColours[index];
  const auto channel = [&](double phase) {
    return std::lround(120 + 100 * std::cos(2.4 * static_cast<double>(index) + phase));
  };
  return fmt::format("#{:02x}{:02x}{:02x}", channel(0), channel(2.1), channel(4.2));
}

}  // namespace

std::string run_svg(const History& history, std::string_view title) {
  std::vector<Panel> panels = panels_for({&history});
  for (Panel& panel : panels) {
    for (const std::string& name : curves_of(panel)) {
      if (!history.contains(name)) continue;
      const Curve& curve = history.at(name);
      const bool evaluated = is_of_evaluations(history, name);
      panel.lines.push_back({.points = thinned(curve),
                             .colour = kColours[evaluated ? 1 : 0],
                             .dots = evaluated,
                             .legend = evaluated ? fmt::format("validation {:.4g}", curve.back().value)
                                                 : fmt::format("training {:.4g}", recent_mean(curve))});
    }
  }
  return draw_page(svg_text(70, 24, "start", title, R"( font-size="16" font-weight="bold")"), 32, std::move(panels));
}

std::string comparison_svg(const std::vector<SeedGroup>& groups) {
  std::vector<const History*> histories;
  for (const SeedGroup& group : groups) {
    for (const RunRecord* run : group.counted) histories.push_back(&run->history);
  }
  std::vector<Panel> panels = panels_for(histories);
  // The steps of two agents may differ in their frames.
  const bool by_frames =
      std::ranges::all_of(histories, [](const History* one) { return one->empty() || one->contains("frames"); });
  if (by_frames) std::swap(panels[0], panels[1]);
  const auto line_at = [](std::size_t line) { return 24 + 18 * static_cast<double>(line); };
  std::string heading = svg_text(kWidth - 30, line_at(groups.size()), "end",
                                 std::string("dots: held out; faint: training") +
                                     (histories.size() > groups.size() ? "; bands: 95% intervals of the mean" : ""));
  for (std::size_t i = 0; i < groups.size(); ++i) {
    const std::vector<const RunRecord*>& runs = groups[i].counted;
    heading += svg_text(70, line_at(i), "start",
                        groups[i].name + (runs.size() > 1 ? fmt::format(" (n = {})", runs.size()) : ""),
                        fmt::format(R"( fill="{}" font-weight="bold")", colour_at(i)));
    for (Panel& panel : panels) {
      panel.across = by_frames ? "frames" : "step";
      for (const std::string& name : curves_of(panel)) {
        std::vector<Curve> curves;
        bool evaluated = true;
        for (const RunRecord* run : runs) {
          Curve points = run->history.contains(name) ? thinned(run->history.at(name)) : Curve();
          if (points.empty()) continue;
          if (by_frames) count_in_frames(points, run->history.at("frames"));
          curves.push_back(std::move(points));
          evaluated = evaluated && is_of_evaluations(run->history, name);
        }
        if (curves.empty()) continue;
        average_into(panel.lines.emplace_back(Line{{}, colour_at(i), evaluated, !evaluated}), curves);
      }
    }
  }
  return draw_page(heading, line_at(groups.size()) - 6, std::move(panels));
}

}  // namespace tensordict::detail
