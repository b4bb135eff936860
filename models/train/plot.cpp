// Draws loss.svg.

#include <tensordict/models/train/metrics.h>

#include <spdlog/fmt/fmt.h>

#include <algorithm>
#include <cmath>

namespace tensordict::detail {
namespace {

constexpr double kLeft = 70;
constexpr double kRight = 730;
constexpr double kTop = 56;
constexpr double kBottom = 380;
constexpr const char* kTrainColour = "#1f77b4";
constexpr const char* kValidationColour = "#d95f02";

struct Point {
  double step;
  double loss;
};

/// Maps values from `low` to `high` onto the pixels from `from` to `to`.
struct Axis {
  double low, high, from, to;
  bool logarithmic = false;

  double pixel(double value) const {
    const double share = logarithmic ? std::log(value / low) / std::log(high / low) : (value - low) / (high - low);
    return from + share * (to - from);
  }

  std::vector<double> ticks(double least_gap) const {
    std::vector<double> values;
    if (logarithmic) {
      const int first = static_cast<int>(std::ceil(std::log10(low)));
      const int last = static_cast<int>(std::floor(std::log10(high)));
      for (int power = first; power <= last; power += (last - first) / 8 + 1) values.push_back(std::pow(10.0, power));
      return values;
    }
    const double rough = std::max((high - low) / 7, least_gap);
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

/// The training loss, averaged over runs of steps so that there are a few hundred points at most.
std::vector<Point> training_points(const History& history) {
  const std::size_t run = history.size() / 300 + 1;
  std::vector<Point> points;
  for (std::size_t start = 0; start < history.size(); start += run) {
    const std::size_t stop = std::min(start + run, history.size());
    double sum = 0;
    for (std::size_t i = start; i < stop; ++i) sum += history[i].loss;
    points.push_back({static_cast<double>(history[stop - 1].step), sum / static_cast<double>(stop - start)});
  }
  return points;
}

Axis loss_axis(std::vector<Point> points, const std::vector<Point>& more) {
  points.insert(points.end(), more.begin(), more.end());
  const auto [least, most] = std::ranges::minmax(points, {}, &Point::loss);
  if (least.loss > 0 && most.loss > 100 * least.loss) return {least.loss / 1.3, most.loss * 1.3, kBottom, kTop, true};
  const double margin = std::max({(most.loss - least.loss) * 0.05, std::abs(most.loss) * 1e-3, 1e-9});
  return {least.loss - margin, most.loss + margin, kBottom, kTop};
}

std::string label(double x, double y, std::string_view anchor, std::string_view text, std::string_view more = "") {
  return fmt::format("<text x=\"{:.1f}\" y=\"{:.1f}\" text-anchor=\"{}\"{}>{}</text>\n", x, y, anchor, more,
                     escape_xml(text));
}

std::string curve(const std::vector<Point>& points, const Axis& x, const Axis& y, const char* colour, bool dots) {
  std::string line;
  std::string marks;
  for (const Point& point : points) {
    line += fmt::format("{:.1f},{:.1f} ", x.pixel(point.step), y.pixel(point.loss));
    if (!dots) continue;
    marks += fmt::format("<circle cx=\"{:.1f}\" cy=\"{:.1f}\" r=\"3\" fill=\"{}\"/>\n", x.pixel(point.step),
                         y.pixel(point.loss), colour);
  }
  return fmt::format("<polyline points=\"{}\" fill=\"none\" stroke=\"{}\" stroke-width=\"1.6\"/>\n{}", line, colour,
                     marks);
}

}  // namespace

std::string loss_svg(const History& history, std::string_view title) {
  const std::vector<Point> training = training_points(history);
  std::vector<Point> validation;
  for (const StepRecord& record : history) {
    if (record.val_loss) validation.push_back({static_cast<double>(record.step), *record.val_loss});
  }
  const Axis x{0, static_cast<double>(history.back().step), kLeft, kRight};
  const Axis y = loss_axis(training, validation);

  std::string svg =
      "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"760\" height=\"430\" viewBox=\"0 0 760 430\" "
      "font-family=\"sans-serif\" font-size=\"13\" fill=\"#222\">\n<rect width=\"760\" height=\"430\" "
      "fill=\"white\"/>\n";
  for (const double tick : y.ticks(0)) {
    svg += fmt::format("<path d=\"M{} {:.1f}H{}\" stroke=\"#e2e2e2\"/>\n", kLeft, y.pixel(tick), kRight);
    svg += label(kLeft - 8, y.pixel(tick) + 4, "end", fmt::format("{:.6g}", tick));
  }
  for (const double tick : x.ticks(1)) {
    svg += fmt::format("<path d=\"M{:.1f} {}v5\" stroke=\"#666\"/>\n", x.pixel(tick), kBottom);
    svg += label(x.pixel(tick), kBottom + 20, "middle", fmt::format("{:.0f}", tick));
  }
  svg += fmt::format("<path d=\"M{} {}V{}H{}\" fill=\"none\" stroke=\"#666\"/>\n", kLeft, kTop, kBottom, kRight);
  svg += label(kLeft, 24, "start", title, R"( font-size="16" font-weight="bold")");
  svg += label(kLeft, 44, "start", y.logarithmic ? "loss (log scale)" : "loss");
  svg += label((kLeft + kRight) / 2, kBottom + 40, "middle", "step");
  svg += curve(training, x, y, kTrainColour, training.size() == 1);
  svg += label(kRight - 150, 44, "end", fmt::format("training {:.4g}", recent_loss(history)),
               fmt::format(" fill=\"{}\"", kTrainColour));
  if (!validation.empty()) {
    svg += curve(validation, x, y, kValidationColour, true);
    svg += label(kRight, 44, "end", fmt::format("validation {:.4g}", validation.back().loss),
                 fmt::format(" fill=\"{}\"", kValidationColour));
  }
  return svg + "</svg>\n";
}

}  // namespace tensordict::detail
