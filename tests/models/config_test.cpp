#include <tensordict/models/config/document.h>

#include <locale>
#include <random>

#include "support/errors.h"
#include "support/files.h"

namespace tensordict::config_test {

using Strings = std::vector<std::string>;
using Sizes = std::vector<int64_t>;
namespace fs = std::filesystem;

namespace {

Config parse(const std::string& text, const Strings& overrides = {}) {
  return detail::parse_config(text, "c.yaml", overrides);
}

template <class T>
T value(const std::string& text) {
  return parse("a: " + text).get<T>("a");
}

std::string repeated(const std::string& text, int count) {
  std::string all;
  for (int i = 0; i < count; ++i) all += text;
  return all;
}

struct DecimalComma : std::numpunct<char> {
  char do_decimal_point() const override { return ','; }
  char do_thousands_sep() const override { return '.'; }
  std::string do_grouping() const override { return "\3"; }
};

class UseDecimalComma {
 public:
  UseDecimalComma() : old_(std::locale::global(std::locale(std::locale(), new DecimalComma))) {}
  UseDecimalComma(const UseDecimalComma&) = delete;
  UseDecimalComma& operator=(const UseDecimalComma&) = delete;
  ~UseDecimalComma() { std::locale::global(old_); }

 private:
  std::locale old_;
};

}  // namespace

TEST_CASE("a config gives each sort of value") {
  CHECK(value<int64_t>("-12") == -12);
  CHECK(value<int64_t>("+0") == 0);
  CHECK(value<double>("1e-3") == 0.001);
  CHECK(value<double>(".5") == 0.5);
  CHECK(value<double>("2") == 2.0);
  CHECK(value<bool>("true"));
  CHECK(value<std::string>("'it''s # text'") == "it's # text");
  CHECK(value<std::string>("|\n  two\n  lines\n") == "two\nlines\n");
  CHECK(value<Key>("next.obs") == Key{"next", "obs"});
  CHECK(value<at::ScalarType>("bfloat16") == at::kBFloat16);
  CHECK(value<Sizes>("[1, 2]") == Sizes{1, 2});
  CHECK(parse("a: null").get<int64_t>("a", 7) == 7);
  CHECK(parse("").section("train").get_count("steps", 3) == 3);
}

TEST_CASE("a number is decimal and whole, or an error even where there is a default") {
  CHECK_ERROR(ConfigError, "leading zero", value<int64_t>("010"));
  CHECK_ERROR(ConfigError, "leading zero", value<double>("-010"));
  CHECK_ERROR(ConfigError, "out of range", value<int64_t>("9223372036854775808"));
  for (const char* text : {"1_000", "0x10", "0o7", "1,5", "8 9", "'8'", "[8]", "+-1", "inf", "nan", ".inf", "1e999"}) {
    INFO(text);
    CHECK_ERROR(ConfigError, "c.yaml:1:4: a: expected", parse(std::string("a: ") + text).get<int64_t>("a", 1));
    CHECK_ERROR(ConfigError, "c.yaml:1:4: a: expected", parse(std::string("a: ") + text).get<double>("a", 1));
  }
  CHECK_ERROR(ConfigError, "whole number", value<int64_t>("2.5"));
  CHECK_ERROR(ConfigError, "at least 1, got 0", parse("a: 0").get_count("a"));
  CHECK_ERROR(ConfigError, "from 0 to 1, got 1.5", parse("a: 1.5").get_within("a", 0, 0, 1));
}

TEST_CASE("numbers and places read the same under a decimal-comma locale") {
  const UseDecimalComma locale;
  CHECK(value<double>("0.001") == 0.001);
  CHECK_ERROR(ConfigError, "expected a number", value<double>("0,001"));
  CHECK_ERROR(ConfigError, "expected a whole number", value<int64_t>("1.000"));
  CHECK_ERROR(ConfigError, "c.yaml:1201:4:", parse(repeated("\n", 1200) + "a: x").get<double>("a"));
}

TEST_CASE("only true and false are booleans") {
  for (const char* text : {"n", "y", "no", "on", "1"}) {
    CHECK(value<std::string>(text) == text);
    CHECK_ERROR(ConfigError, "true or false", value<bool>(text));
  }
}

TEST_CASE("YAML that would lose some of its text is refused at its place") {
  CHECK_ERROR(ConfigError, "c.yaml:3:1: the field \"a\" is given twice, first on line 1", parse("a: 1\nb: 2\n'a': 3"));
  CHECK_ERROR(ConfigError, "c.yaml:1:11: the field \"x\"", parse("a: {x: 1, x: 2}"));
  CHECK_ERROR(ConfigError, "c.yaml:2:1: a second document", parse("a: 1\n---\nb: 2"));
  CHECK(parse("---\na: 1\n...\n").has("a"));
  for (const char* text : {"a: 1\nb: \"x\nc: 3\n", "a: 1\nb: 'x\nc: 3\n", "a: 1\nb: \"x\nc: 3", "a: 1\nb: 'x''\nc: 3\n",
                           "a: 1\nb: \"x\nc: \"y\"\n", "a: 1\nb: &r \"x\\\"\nc: 3\n", "é: é\nb: \"x\nc: 3\n"}) {
    INFO(text);
    CHECK_ERROR(ConfigError, "c.yaml:2:4: this quote is not closed", parse(text));
  }
  CHECK_ERROR(ConfigError, "c.yaml:1:4: this bracket is not closed", parse("a: [1, 2\nb: 3\n"));
  CHECK_ERROR(ConfigError, "c.yaml:2:1: a tab", parse("a:\n\tb: 1"));
  CHECK_ERROR(ConfigError, "c.yaml:2:1: a control character", parse("a: 1\n\x04\nb: 2"));
  CHECK_ERROR(ConfigError, "tags", parse("a: !!int 1"));
  CHECK_ERROR(ConfigError, "name of a field", parse("[a]: 1"));
  CHECK_ERROR(ConfigError, "mapping of sections", parse("- a"));
}

TEST_CASE("a merge fills in the fields that a mapping does not give itself") {
  const Config c = parse("a: &a {x: 1, y: 1}\nb: &b {y: 2, z: 2}\nc: {x: 3, <<: [*a, *b]}").child("c");
  CHECK(c.get<int64_t>("x") == 3);
  CHECK(c.get<int64_t>("y") == 1);
  CHECK(c.get<int64_t>("z") == 2);
  CHECK_ERROR(ConfigError, "<< takes a mapping", parse("a: {<<: 1}"));
}

TEST_CASE("an alias is a copy, and cannot hold itself") {
  const Config root = parse("a: &a {x: 1}\nb: *a", {"b.x=2"});
  CHECK(root.child("a").get<int64_t>("x") == 1);
  CHECK(root.child("b").get<int64_t>("x") == 2);
  CHECK_ERROR(ConfigError, "c.yaml:1:11: this alias lies inside its own anchor", parse("a: &a [1, *a]"));
  CHECK_ERROR(ConfigError, "cycle", parse("a: &a {<<: *a}"));
}

TEST_CASE("an override sets fields, list elements and what the file leaves out") {
  const std::string text = "a: [{x: 1}, {name: head, x: 2}]\nin: {next.obs: {n: 1}}";
  const Config root =
      parse(text, {"a.0.x=5", "a.head.x=6", "b.c.d=[1, 2]", "e=x: y # z", "in.next.obs.n=3", "f=1", "f="});
  CHECK(root.child("a").elements()[0].get<int64_t>("x") == 5);
  CHECK(root.child("a").elements()[1].get<int64_t>("x") == 6);
  CHECK(root.child("b").child("c").get<Sizes>("d") == Sizes{1, 2});
  CHECK(root.get<std::string>("e") == "x: y # z");
  CHECK(root.child("in").child("next.obs").get<int64_t>("n") == 3);
  CHECK_FALSE(root.has("f"));

  CHECK_ERROR(ConfigError, "override a.2.x=1: \"a\" has no \"2\"; it has 0, 1, head", parse(text, {"a.2.x=1"}));
  CHECK_ERROR(ConfigError, "did you mean \"head\"", parse(text, {"a.haed.x=1"}));
  CHECK_ERROR(ConfigError, "\"a.0.x\" is a single value", parse(text, {"a.0.x.y=1"}));
  CHECK_ERROR(ConfigError, "override n=010: n: expected", parse(text, {"n=010"}).get<int64_t>("n"));
  for (const char* bad : {"a", "=1", "a..b=1", "a.=1"}) CHECK_ERROR(ConfigError, "path=value", parse(text, {bad}));
}

TEST_CASE("a reference takes the value that its path has after the overrides") {
  const Config root =
      parse("a: ${b}\nb: ${c.0}\nc: [4]\nd: {x: ${a}, y: \"${c}\", z: run-${a}-$${a}}\ne: ${d.y.0}", {"c.0=8"});
  CHECK(root.child("d").get<int64_t>("x") == 8);
  CHECK(root.child("d").get<Sizes>("y") == Sizes{8});
  CHECK(root.child("d").get<std::string>("z") == "run-8-${a}");
  CHECK(root.get<int64_t>("e") == 8);

  CHECK_ERROR(ConfigError, "c.yaml:2:4: ${widht}: the config has no \"widht\"; did you mean",
              parse("width: 1\na: ${widht}"));
  CHECK_ERROR(ConfigError, "cycle", parse("a: ${b}\nb: ${a}"));
  CHECK_ERROR(ConfigError, "cycle", parse("a: {b: ${a}}"));
  CHECK_ERROR(ConfigError, "cycle", parse("a: ${a.b}"));
  CHECK_ERROR(ConfigError, "no single value", parse("a: [1]\nb: x${a}"));
  CHECK_ERROR(ConfigError, "a reference reads", parse("a: ${b"));
}

TEST_CASE("a field that nothing reads is reported with the nearest that was asked for") {
  const Config root = parse("a:\n  - gian: 2");
  CHECK(root.child("a").elements()[0].get<double>("gain", 1) == 1);
  CHECK_ERROR(ConfigError, "c.yaml:2:5: a.0: unknown field \"gian\"; did you mean \"gain\"?",
              detail::check_all_read(root));
  CHECK_ERROR(ConfigError, "a: missing field \"out_features\"",
              parse("a: {in_features: 1}").child("a").child("out_features"));
  CHECK_ERROR(ConfigError, "c.yaml:2:3: a.path needs a value", parse("a:\n  path:\nb: 1").child("a").child("path"));
}

TEST_CASE("a path is relative to its file, or to the working directory in an override") {
  const testing::TempDir folder;
  const fs::path file = folder.write("c.yaml", "a: x.txt\nb: y.txt\nc: ${d}/z.txt\ne: /x");
  const Config root = detail::load_config(file, {"b=y.txt", "d=data"});
  CHECK(root.get<fs::path>("a") == folder / "x.txt");
  CHECK(root.get<fs::path>("b") == "y.txt");
  CHECK(root.get<fs::path>("c") == "data/z.txt");
  CHECK(root.get<fs::path>("e") == "/x");

  const Config moved = detail::parse_config(detail::to_yaml(root), "elsewhere/c.yaml");
  CHECK(moved.get<fs::path>("a") == fs::canonical(folder.path()) / "x.txt");
  CHECK(moved.get<fs::path>("b") == fs::current_path() / "y.txt");
  CHECK_ERROR(ConfigError, "none.yaml", detail::load_config(folder / "none.yaml"));
}

TEST_CASE("a written config reads back the same") {
  const Config root = parse(R"(model:
  texts: ["null", "", "a: b", "q\"\\\n", "$${x}", größe, '8', -, "- a", ~]
  nested: [[1, 2], [{a: 1, b: []}, {}], {"<<": 1, "a b": 2}]
  rate: -1.5e-3
)",
                            {"model.other=# [x]"});
  const std::string written = detail::to_yaml(root);
  INFO(written);
  CHECK(detail::flatten_config(root).size() == 16);
  CHECK(detail::flatten_config(parse(written)) == detail::flatten_config(root));
  CHECK(detail::to_yaml(parse(written)) == written);
}

TEST_CASE("a written config leaves definitions out, but moves no item of a list") {
  const Config root = parse("own: {gone: &a 1, list: [&b {x: 2}, {y: &c 3}, 4]}\nmodel: {z: *a}");
  CHECK(detail::to_yaml(root) == "own:\n  list:\n    - x: 2\n    - y: 3\n    - 4\nmodel:\n  z: 1\n");
}

TEST_CASE("size, nesting and expansion are bounded") {
  const testing::TempDir folder;
  CHECK_ERROR(ConfigError, "big.yaml", detail::load_config(folder.write("big.yaml", repeated("# comment\n", 110'000))));
  CHECK(parse("a: " + repeated("[", 60) + repeated("]", 60)).has("a"));
  CHECK_ERROR(ConfigError, "64 levels", parse("a: " + repeated("[", 5000) + repeated("]", 5000)));
  CHECK_ERROR(ConfigError, "64 levels", parse("", {repeated("a.", 5000) + "a=1"}));

  std::string aliases = "a0: &a0 [x]\n";
  std::string references = "a0: [x]\n";
  std::string texts = "a0: x\n";
  for (int i = 1; i < 40; ++i) {
    const std::string name = "a" + std::to_string(i);
    const std::string last = "a" + std::to_string(i - 1);
    aliases += c10::str(name, ": &", name, " [*", last, " , *", last, " ]\n");
    references += c10::str(name, ": [${", last, "}, ${", last, "}]\n");
    texts += c10::str(name, ": ${", last, "}${", last, "}\n");
  }
  CHECK_ERROR(ConfigError, "100000 values", parse(aliases));
  CHECK_ERROR(ConfigError, "100000 values", parse(references));
  CHECK_ERROR(ConfigError, "16 MiB", parse(texts));

  std::string chain;
  for (int i = 0; i < 1000; ++i) chain += c10::str("a", i, ": ${a", i + 1, "}\n");
  CHECK_ERROR(ConfigError, "too many references", parse(chain + "a1000: 1"));
}

TEST_CASE("a config with slips of the hand either reads and writes back, or fails with a place") {
  const std::string sound = "w: 3\nmodel: &m\n  a: [1, 'x', ${w}]\n  b: {c: \"y\"} # z\nloss:\n  - <<: *m\n    d: 1\n";
  const std::string slips = "[]{}:,-&*'\"#$|>?!% \n\tx";
  std::mt19937 random(1);
  for (int trial = 0; trial < 2000; ++trial) {
    std::string text = sound;
    for (int i = 0; i <= trial % 3; ++i)
      text.replace(random() % text.size(), random() % 2, random() % 2, slips[random() % slips.size()]);
    INFO(text);
    std::optional<Config> root;
    try {
      root = parse(text);
    } catch (const ConfigError& error) {
      REQUIRE_THAT(error.what(), Catch::Matchers::Matches("c\\.yaml:\\d+:\\d+: [^]*"));
      continue;
    }
    REQUIRE(detail::flatten_config(parse(detail::to_yaml(*root))) == detail::flatten_config(*root));
  }
}

}  // namespace tensordict::config_test
