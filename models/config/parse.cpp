// Builds the tree from yaml-cpp's events, since its own document hides duplicates and shares aliased nodes.

#include <tensordict/core/support/message.h>
#include <tensordict/models/config/node.h>

#include <yaml-cpp/eventhandler.h>
#include <yaml-cpp/exceptions.h>
#include <yaml-cpp/mark.h>
#include <yaml-cpp/parser.h>

#include <algorithm>
#include <array>
#include <map>
#include <optional>
#include <sstream>

namespace tensordict::detail {
namespace {

using Sort = ConfigNode::Sort;

// Inside `[...]` and `{...}`, YAML would end a value at the braces of `${path}`. These stand in for them.
constexpr char kOpen = '\x01';
constexpr char kClose = '\x02';

std::string hide_references(std::string text) {
  for (std::size_t at = text.find("${"); at != std::string::npos; at = text.find("${", at + 1)) {
    const std::size_t close = text.find_first_of("}{ \n\"',", at + 2);
    if (close == std::string::npos || text[close] != '}') continue;
    text[at + 1] = kOpen;
    text[close] = kClose;
  }
  return text;
}

std::string show_references(std::string text) {
  for (std::size_t at = 1; at < text.size(); ++at) {
    if (text[at] != kOpen || text[at - 1] != '$') continue;
    text[at] = '{';
    at = text.find(kClose, at);
    if (at == std::string::npos) break;
    text[at] = '}';
  }
  return text;
}

/// A character that word processors and web pages put where YAML needs a plain one.
struct Lookalike {
  std::string_view text;
  const char* name;
  const char* remedy = "type a plain space, or delete it";
  bool is_space = true;
};

constexpr auto kLookalikes = std::to_array<Lookalike>({
    {"\u00A0", "a no-break space (U+00A0)"},
    {"\u202F", "a narrow no-break space (U+202F)"},
    {"\u2002", "an en space (U+2002)"},
    {"\u2003", "an em space (U+2003)"},
    {"\u2007", "a figure space (U+2007)"},
    {"\u2009", "a thin space (U+2009)"},
    {"\u3000", "an ideographic space (U+3000)"},
    {"\u200B", "a zero-width space (U+200B)", "delete it"},
    {"\uFEFF", "a byte-order mark (U+FEFF)", "delete it"},
    {"\u201C", "a curly quote", "type a straight one", false},
    {"\u201E", "a curly quote", "type a straight one", false},
    {"\u2018", "a curly quote", "type a straight one", false},
    {"\u2013", "an en dash", "type a hyphen", false},
    {"\u2014", "an em dash", "type a hyphen", false},
    {"\u2212", "a minus sign (U+2212)", "type a hyphen", false},
});

/// Whether `odd` stands in `word` where it was meant as syntax. Inside a name, it is part of that.
bool is_misplaced(const Lookalike& odd, const std::string& word) {
  if (word.starts_with(odd.text)) return true;
  return odd.is_space &&
         (word.ends_with(odd.text) || word.find(c10::str(':', odd.text)) != std::string::npos ||
          word.find(c10::str(odd.text, '#')) != std::string::npos || word.starts_with(c10::str('-', odd.text)));
}

void forget_anchors(ConfigNode& node) {
  node.definition = false;
  for (ConfigNode& child : node.children) forget_anchors(child);
}

class Reader : public YAML::EventHandler {
 public:
  Reader(const std::string& text, std::shared_ptr<const ConfigSource> source, bool has_lines, ConfigBudget& budget)
      : text_(hide_references(text)), source_(std::move(source)), has_lines_(has_lines), budget_(&budget) {
    check_characters(text);
  }

  ConfigNode read() {
    root_.place = place(0, 0);
    std::istringstream stream(text_);
    try {
      YAML::Parser parser(stream);
      while (parser.HandleNextDocument(*this)) ++documents_;
    } catch (const YAML::Exception& error) {
      explain(error);
    }
    return std::move(root_);
  }

  void OnDocumentStart(const YAML::Mark& mark) override {
    if (documents_ == 0) return;
    check_lookalike(offset(mark));
    place(mark).fail(text_.compare(offset(mark), 3, "---") == 0
                         ? "a second document starts here; a config is one YAML document"
                         : "this lies outside the document; check its indentation and brackets");
  }
  void OnDocumentEnd() override {}

  void OnNull(const YAML::Mark& mark, YAML::anchor_t anchor) override { add(make(Sort::Null, mark, "?"), anchor); }

  void OnAlias(const YAML::Mark& mark, YAML::anchor_t anchor) override {
    const auto found = anchors_.find(anchor);
    if (found == anchors_.end()) place(mark).fail("this alias lies inside its own anchor, which makes a cycle");
    budget_->spend(found->second, open_.size(), place(mark));
    add(found->second, YAML::NullAnchor);
  }

  void OnScalar(const YAML::Mark& mark, const std::string& tag, YAML::anchor_t anchor,
                const std::string& value) override {
    ConfigNode node = make(Sort::Scalar, mark, tag);
    node.text = show_references(value);
    node.quoted = tag == "!";
    if (node.quoted) {
      check_quote_closes(mark);
    } else if (std::ranges::any_of(value, [](char byte) { return static_cast<signed char>(byte) < 0; })) {
      for (const Lookalike& odd : kLookalikes) {
        if (is_misplaced(odd, value)) fail_lookalike(odd, text_.find(odd.text, offset(mark)));
      }
    }
    add(std::move(node), anchor);
  }

  void OnSequenceStart(const YAML::Mark& mark, const std::string& tag, YAML::anchor_t anchor,
                       YAML::EmitterStyle::value /*style*/) override {
    open_.push_back({make(Sort::List, mark, tag), anchor});
  }
  void OnMapStart(const YAML::Mark& mark, const std::string& tag, YAML::anchor_t anchor,
                  YAML::EmitterStyle::value /*style*/) override {
    open_.push_back({make(Sort::Mapping, mark, tag), anchor});
  }
  void OnSequenceEnd() override { close(); }
  void OnMapEnd() override { close(); }

 private:
  /// A list or mapping that has not ended yet.
  struct Open {
    ConfigNode node;
    YAML::anchor_t anchor;
    std::optional<ConfigNode> key{};
    std::map<std::string, int> lines{};  // of each name so far
    std::vector<ConfigNode> merged{};
  };

  Place place(int line, int column) const { return {source_, has_lines_ ? line + 1 : 0, column + 1}; }
  Place place(const YAML::Mark& mark) const { return place(std::max(mark.line, 0), std::max(mark.column, 0)); }
  std::size_t offset(const YAML::Mark& mark) const {
    return std::min<std::size_t>(std::max(mark.pos, 0), text_.size());
  }

  void check_characters(const std::string& text) const {
    int line = 0;
    int column = 0;
    bool indenting = true;
    for (std::size_t at = 0; at < text.size(); ++at, ++column) {
      const auto c = static_cast<unsigned char>(text[at]);
      if (c == '\n') {
        ++line;
        column = -1;
      } else if (c < ' ' && c != '\t' && c != '\r') {
        place(line, column).fail("a control character cannot be part of a config");
      } else if (c == '\t' && indenting) {
        const std::size_t next = text.find_first_not_of(" \t", at);
        if (next != std::string::npos && text[next] != '\n' && text[next] != '#') {
          place(line, column).fail("a tab indents this line; YAML is indented with spaces");
        }
      }
      indenting = c == '\n' || (indenting && c == ' ');
    }
  }

  /// Whether the quote at `at` is closed on its own line. One that is not would swallow the lines after it.
  bool closes(std::size_t at) const {
    const char mark = text_[at];
    for (++at; at < text_.size() && text_[at] != '\n'; ++at) {
      const char next = text_[at + 1];
      if (mark == '"' ? text_[at] == '\\' && next != '\n' : text_[at] == mark && next == mark) {
        ++at;
      } else if (text_[at] == mark) {
        return true;
      }
    }
    return false;
  }

  void check_quote_closes(const YAML::Mark& mark) const {
    std::size_t at = offset(mark);
    while (at < text_.size() && (text_[at] == '&' || text_[at] == '#')) {
      at = text_.find_first_not_of(" \t\n", text_.find_first_of(text_[at] == '&' ? " \t\n" : "\n", at));
    }
    if (at < text_.size() && (text_[at] == '"' || text_[at] == '\'') && !closes(at)) fail_unclosed(place(mark));
  }

  [[noreturn]] void fail_lookalike(const Lookalike& odd, std::size_t at) const {
    const std::string_view before = std::string_view(text_).substr(0, at);
    place(static_cast<int>(std::ranges::count(before, '\n')),
          static_cast<int>(before.size() - (before.rfind('\n') + 1)))
        .fail(c10::str("this is ", odd.name, ", which YAML takes for a letter; ", odd.remedy));
  }

  /// Fails if one stands at `at`, and not inside a word.
  void check_lookalike(std::size_t at) const {
    if (at > 0 && std::string_view(" \n[]{},:-\"'").find(text_[at - 1]) == std::string::npos) return;
    for (const Lookalike& odd : kLookalikes) {
      if (text_.compare(at, odd.text.size(), odd.text) == 0) fail_lookalike(odd, at);
    }
  }

  [[noreturn]] static void fail_unclosed(const Place& place) { place.fail("this quote is not closed on its line"); }

  /// yaml-cpp notices an unclosed quote or bracket far from where it opened, so this looks for that place.
  [[noreturn]] void explain(const YAML::Exception& error) const {
    int line = 0;
    std::size_t line_start = 0;
    for (std::size_t at = 0; at < offset(error.mark); ++at) {
      const bool starts_word = at == line_start || std::string_view(" [{,").find(text_[at - 1]) != std::string::npos;
      if (text_[at] == '\n') {
        ++line;
        line_start = at + 1;
      } else if (starts_word && text_[at] == '#') {
        at = std::min(text_.find('\n', at), text_.size()) - 1;
      } else if (starts_word && (text_[at] == '"' || text_[at] == '\'')) {
        if (!closes(at)) fail_unclosed(place(line, static_cast<int>(at - line_start)));
        at = text_.find(text_[at], at + 1);
      } else {
        check_lookalike(at);
      }
    }
    check_lookalike(offset(error.mark));
    if (!open_.empty() &&
        (error.msg == YAML::ErrorMsg::END_OF_SEQ_FLOW || error.msg == YAML::ErrorMsg::END_OF_MAP_FLOW)) {
      open_.back().node.place.fail("this bracket is not closed, or a comma is missing inside it");
    }
    place(error.mark).fail("not valid YAML: " + error.msg);
  }

  ConfigNode make(Sort sort, const YAML::Mark& mark, const std::string& tag) {
    if (!tag.empty() && tag != "?" && tag != "!") place(mark).fail("a config has no YAML tags; remove this one");
    ConfigNode node{.sort = sort, .place = place(mark)};
    budget_->spend(node, open_.size(), node.place);
    return node;
  }

  void close() {
    Open done = std::move(open_.back());
    open_.pop_back();
    // A mapping's own fields win over merged ones, and earlier merged ones over later.
    for (ConfigNode& from : done.merged) {
      for (ConfigNode& field : from.children) {
        if (done.lines.emplace(field.name, 0).second) done.node.children.push_back(std::move(field));
      }
    }
    add(std::move(done.node), done.anchor);
  }

  void add(ConfigNode node, YAML::anchor_t anchor) {
    if (anchor != YAML::NullAnchor) {
      budget_->spend(node, open_.size(), node.place);
      forget_anchors(anchors_[anchor] = node);
      node.definition = true;
    }
    if (open_.empty()) {
      root_ = std::move(node);
    } else if (open_.back().node.sort == Sort::List) {
      open_.back().node.children.push_back(std::move(node));
    } else {
      add_to_mapping(open_.back(), std::move(node));
    }
  }

  static void add_to_mapping(Open& mapping, ConfigNode node) {
    if (!mapping.key) {
      if (node.sort != Sort::Scalar || node.text.empty()) node.place.fail("expected the name of a field");
      const auto [first, fresh] = mapping.lines.emplace(node.text, node.place.line);
      if (!fresh) {
        node.place.fail("the field " + quote(node.text) + " is given twice" +
                        (first->second > 0 ? ", first on line " + std::to_string(first->second) : ""));
      }
      mapping.key = std::move(node);
      return;
    }
    const ConfigNode key = std::move(*mapping.key);
    mapping.key.reset();
    if (key.text == "<<" && !key.quoted) {
      mapping.merged = node.sort == Sort::List ? std::move(node.children) : std::vector{std::move(node)};
      for (const ConfigNode& from : mapping.merged) {
        if (from.sort != Sort::Mapping) key.place.fail("<< takes a mapping or a list of mappings, such as *name");
      }
      return;
    }
    node.name = key.text;
    node.name_place = key.place;
    if (node.sort == Sort::Null) node.place = key.place;  // An empty value is marked at whatever follows it.
    mapping.node.children.push_back(std::move(node));
  }

  std::string text_;
  std::shared_ptr<const ConfigSource> source_;
  bool has_lines_;
  ConfigBudget* budget_;
  int documents_ = 0;
  std::vector<Open> open_;
  std::map<YAML::anchor_t, ConfigNode> anchors_;
  ConfigNode root_;
};

}  // namespace

ConfigNode parse_yaml(const std::string& text, const std::shared_ptr<const ConfigSource>& source, bool has_lines,
                      ConfigBudget& budget) {
  return Reader(text, source, has_lines, budget).read();
}

}  // namespace tensordict::detail
