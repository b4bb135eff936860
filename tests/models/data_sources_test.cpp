#include <tensordict/core/io.h>
#include <tensordict/core/ops.h>
#include <tensordict/models/config/document.h>
#include <tensordict/models/config/support/encoding.h>
#include <tensordict/models/data/sources.h>
#include <tensordict/models/data/text/pair_file.h>
#include <tensordict/models/data/tokenizer.h>

#include <ATen/CPUGeneratorImpl.h>

#include <ctime>
#include <set>

#include "support/errors.h"
#include "support/files.h"

namespace tensordict::data_sources_test {

using namespace tensordict::detail;
using tensordict::testing::TempDir;

namespace {

using Strings = std::vector<std::pair<std::string, std::string>>;

Strings pairs_in(std::string_view bytes, const PairFormat& format = {}) {
  const TempDir dir;
  Strings texts;
  for (const Pair& pair : read_pairs(dir.write("my pairs.txt", bytes), format))
    texts.emplace_back(pair.source, pair.target);
  return texts;
}

std::string utf16(std::u16string_view text, bool big_endian) {
  std::string bytes;
  for (const char16_t unit : text) {
    bytes += static_cast<char>(big_endian ? unit >> 8 : unit);
    bytes += static_cast<char>(big_endian ? unit : unit >> 8);
  }
  return bytes;
}

std::vector<std::string> decode_rows(const DataSource& data, const at::Tensor& tokens) {
  std::vector<std::string> rows;
  for (const at::Tensor& row : tokens.contiguous().unbind()) {
    rows.push_back(data.tokenizer()->decode({row.data_ptr<int64_t>(), static_cast<size_t>(row.numel())}));
  }
  return rows;
}

}  // namespace

TEST_CASE("pairs read the same however the file was saved") {
  const Strings wanted{{"été", "summer"}, {"😀", "smile"}};
  CHECK(pairs_in("été\tsummer\n😀\tsmile") == wanted);
  CHECK(pairs_in("\uFEFFété\tsummer\r\n😀\tsmile\r\n\r\n\r\n") == wanted);
  CHECK(pairs_in("été\tsummer\r😀\tsmile\r") == wanted);
  CHECK(pairs_in(utf16(u"\uFEFFété\tsummer\r\n😀\tsmile\r\n", false)) == wanted);
  CHECK(pairs_in(utf16(u"\uFEFFété\tsummer\n😀\tsmile\n", true)) == wanted);
  CHECK(pairs_in(utf16(u"été\tsummer\n😀\tsmile\n", false)) == wanted);
  CHECK(pairs_in("Source,Target\nété,summer\n,\n😀,smile\n") == wanted);
  CHECK(pairs_in("\"été\";\"summer\";\n\"😀\";\"smile\";\n") == wanted);
  CHECK(pairs_in("sep=;\nété ; summer\n 😀; \"smile\" \n") == wanted);
  CHECK(pairs_in("\"été\"\t\"summer\"\n\"😀\"\t\"smile\"\n") == wanted);
  CHECK(pairs_in("target\tsource\nsummer\tété\nsmile\t😀\n") == wanted);
  CHECK(pairs_in("mot;word\nété;summer\n😀;smile\n", {.header = true}) == wanted);
}

TEST_CASE("quotes are special in CSV, and between tabs only if a program wrote them") {
  CHECK(pairs_in("\"May 1, 2020\",\"say \"\"hi\"\"\nthen go\"\n") == Strings{{"May 1, 2020", "say \"hi\"\nthen go"}});
  CHECK(pairs_in("May 1, 2020;a\n1 May;b\n") == Strings{{"May 1, 2020", "a"}, {"1 May", "b"}});
  CHECK(pairs_in("\"Hi\", he said\t\"Salut\"\n") == Strings{{"\"Hi\", he said", "\"Salut\""}});
  CHECK(pairs_in("\"Hi\"\tSalut\n") == Strings{{"\"Hi\"", "Salut"}});
  CHECK(pairs_in("\"a\" or \"b\"\t\"c\"\n") == Strings{{"\"a\" or \"b\"", "\"c\""}});
  CHECK(pairs_in("\"say \"\"hi\"\"\"\thello\n\"a, b\"\tc\n") == Strings{{"say \"hi\"", "hello"}, {"a, b", "c"}});
}

TEST_CASE("a faulty or ambiguous pair file is refused at its line") {
  CHECK_ERROR(IoError, ":3: expected a source and a target separated by a tab, but found 1 column",
              pairs_in("a\tb\n\nc d\n"));
  CHECK_ERROR(IoError, ":2: expected a source and a target separated by a comma, but found 3",
              pairs_in("a,b\nc,d,e\n"));
  CHECK_ERROR(IoError, ":2: a quote is never closed", pairs_in("a,b\n\"c,d\ne,f\n"));
  CHECK_ERROR(IoError, ":3: the target is empty", pairs_in("My title,\nsource,target\na,\n"));
  CHECK_ERROR(IoError, ":2: the source is empty", pairs_in("a\tb\n\tc\n"));
  CHECK_ERROR(IoError, ":2: this line is not UTF-8", pairs_in("a\tb\ncaf\xE9\tc\n"));
  CHECK_ERROR(IoError, "no source and target lines", pairs_in("\n\n"));
  CHECK_ERROR(IoError, "data.delimiter", pairs_in("1,5;x\n2,5;y\n"));
  CHECK(pairs_in("1,5;x\n", {.delimiter = "semicolon"}) == Strings{{"1,5", "x"}});
}

TEST_CASE("a pair file's columns are picked by name or by number, and its title is passed over") {
  const Strings wanted{{"été", "summer"}, {"eau", "water"}};
  const PairFormat named{.names = {"français", "English"}};
  CHECK(pairs_in("Words\n\nID; ENGLISH; FRANÇAIS\r\n1; summer; été\r\n;;\r\n2; water; eau\r\n", named) == wanted);
  CHECK(pairs_in("summer\t1\tété\t\nwater\t2\teau\tCC-BY\n", {.places = {2, 0}}) == wanted);
  CHECK(pairs_in("My title\nsource\ttarget\nété\tsummer\neau\twater\n") == wanted);
  CHECK(pairs_in("Words, 2020\nsource\ttarget\nété\tsummer\neau\twater\n") == wanted);
  CHECK(pairs_in("My title,,\nTarget,id,Source\nsummer,1,été\nwater,NA,eau\n") == wanted);
  CHECK(pairs_in("My title\nmot,word\nété,summer\neau,water\n", {.header = true}) == wanted);
  CHECK(pairs_in("price;word\n1,5;cheap\n", {.header = true}) == Strings{{"1,5", "cheap"}});
  CHECK(pairs_in("hot\tcold\ninput\toutput\nup\tdown\n").size() == 3);
  CHECK(pairs_in("hot\tcold\ninput, output, error\tstreams\n").size() == 2);

  CHECK_ERROR(IoError, "data.columns", pairs_in("a\tb\tc\nd\te\tf\n"));
  CHECK_ERROR(IoError, ":2: the header has no column \"English\"", pairs_in("Words\nfrançais,german\na,b\n", named));
  CHECK_ERROR(IoError, ":3: the row has 2 cells", pairs_in("français,id,english\na,1,b\nc,d\n", named));
  const auto format = [](const char* yaml) { return read_pair_format(parse_config(yaml, "c.yaml")); };
  CHECK(format("columns: [3, 1]").places == std::vector<std::size_t>{2, 0});
  CHECK(format("columns: ['3', b]").names == std::vector<std::string>{"3", "b"});
  CHECK_ERROR(ConfigError, "two names, or two numbers", format("columns: [a, 2]"));
}

TEST_CASE("a file of nothing but blanks, empty cells or a header has no pairs") {
  for (const char* text : {" \"\"", "\"\" ", " \"\";\"\"", "\"\", \"\"\n", "\"\"\t\"\"", ";", ",\n,", "\t", "\uFEFF",
                           "", "sep=;\n", "source,target\n"}) {
    INFO(text);
    CHECK_ERROR(IoError, "has no pairs", pairs_in(text));
    CHECK_THROWS_AS(pairs_in(text, {.header = true}), IoError);
    CHECK_THROWS_AS(pairs_in(text, {.names = {"source", "target"}}), IoError);
  }
}

TEST_CASE("data.encoding names any encoding, and a byte-order mark overrides it") {
  const Strings russian{{"Привет", "hello"}};
  CHECK_ERROR(IoError, "data.encoding", pairs_in(utf16(u"Привет\thello\n", false)));
  CHECK(pairs_in(utf16(u"Привет\thello\n", false), {.encoding = "utf-16le"}) == russian);
  CHECK(pairs_in("\xCF\xF0\xE8\xE2\xE5\xF2\thello", {.encoding = "windows-1251"}) == russian);
  CHECK(pairs_in("\uFEFFПривет\thello", {.encoding = "windows-1251"}) == russian);
  CHECK_ERROR(IoError, "utf-16le or utf-16be", pairs_in(utf16(u"a\tb", false), {.encoding = "utf-16"}));
  CHECK_ERROR(IoError, "unknown encoding \"klingon\"", pairs_in("a\tb", {.encoding = "klingon"}));
  const TempDir dir;
  dir.write("text.txt", "\xE9t\xE9 \xE9t\xE9");
  const auto data =
      make_text_data({parse_config("{path: text.txt, context: 3, validation: 0, encoding: latin1}", dir / "c.yaml")});
  CHECK(data->tokenizer()->decode(data->tokenizer()->encode("été")) == "été");
}

TEST_CASE("characters and line endings are whole wherever a block of the file ends") {
  const TempDir dir;
  std::string bytes;
  std::string wanted;
  std::u16string wide = u"\uFEFF";
  for (int i = 0; i < 70'000; ++i) {  // 7 bytes, and 5 units
    bytes += "a😀\r\n";
    wide += u"a😀\r\n";
    wanted += "a😀\n";
  }
  CHECK((read_text_file(dir.write("8.txt", bytes), kMaxTextBytes) == wanted));
  CHECK((read_text_file(dir.write("16.txt", utf16(wide, true)), kMaxTextBytes) == wanted));
  CHECK_ERROR(IoError, ":70001: this line is not", read_text_file(dir.write("cut.txt", bytes + "\xF0\x9F"), 1 << 20));
  CHECK_ERROR(IoError, "larger than the limit", read_text_file(dir / "8.txt", 1000));
}

TEST_CASE("only well-formed UTF-8 decodes") {
  CHECK((decode_utf8("aé€😀", "") == U"aé€😀"));
  CHECK(encode_utf8(U"aé€😀") == "aé€😀");
  for (const char* bad : {"\x80", "\xC0\xAF", "\xE2\x82", "\xED\xA0\x80", "\xF4\x90\x80\x80"}) {
    CHECK_THROWS_AS(decode_utf8(bad, ""), IoError);
  }
}

TEST_CASE("every sample date occurs once, and the C library reads its spelling as its target") {
  std::set<std::string> targets;
  int64_t understood = 0;
  for (const Pair& pair : date_pairs()) {
    targets.insert(pair.target);
    std::string text = pair.source;
    for (std::size_t i = 1; i + 1 < text.size(); ++i) {
      if (std::isdigit(text[i - 1]) != 0 && std::isalpha(text[i]) != 0) text.erase(i, 2);  // "3rd"
    }
    for (const char* format : {"%d %B %Y", "%B %d, %Y", "%d of %B %Y", "%d.%m.%Y", "%Y/%m/%d"}) {
      std::tm date{};
      const char* end = strptime(text.c_str(), format, &date);
      if (end == nullptr || *end != 0) continue;
      std::string iso(11, 0);
      iso.resize(std::strftime(iso.data(), iso.size(), "%Y-%m-%d", &date));
      understood += iso == pair.target ? 1 : 0;
    }
  }
  CHECK(targets.size() == 73'049);
  CHECK(understood == 73'049);
}

TEST_CASE("no held-out source is trained on, even if it is repeated") {
  const TempDir dir;
  std::string lines;
  for (int i = 0; i < 300; ++i) lines += std::to_string(i % 50) + "\t" + std::to_string(i) + "\n";
  dir.write("pairs.tsv", lines);
  const auto data = make_pair_data({parse_config("{path: pairs.tsv, validation: 0.2}", dir / "c.yaml")});
  REQUIRE(data->validation_size() == 60);
  const auto held_out = decode_rows(*data, data->validation(0, 60).get("source"));
  at::Generator generator = at::detail::createCPUGenerator(0);
  const TensorDict batch = data->sample(2000, generator);
  const auto trained = decode_rows(*data, batch.get("source"));
  CHECK(std::set(trained.begin(), trained.end()).size() == 40);
  CHECK(std::ranges::find_first_of(trained, held_out) == trained.end());

  const auto targets = decode_rows(*data, batch.get("targets"));
  for (std::size_t i = 0; i < 20; ++i) CHECK(std::to_string(std::stoi(targets[i]) % 50) == trained[i]);
  CHECK(batch.get("tokens").slice(1, 1).equal(batch.get("targets").slice(1, 0, -1)));
  CHECK(batch.get("target_mask").sum(1).equal(batch.get("targets").ne(0).sum(1) + 1));
}

TEST_CASE("text trains on its start and validates on windows of its end") {
  const TempDir dir;
  dir.write("text.txt", "abcdefghijklmnopqrs\r\n\r\n");
  const auto data = make_text_data({parse_config("{path: text.txt, context: 3, validation: 0.4}", dir / "c.yaml")});
  CHECK(data->specs().at("tokens") == Spec{{3}, at::kLong, 20});
  const TensorDict held_out = data->validation(0, data->validation_size());
  CHECK(decode_rows(*data, held_out.get("tokens")) == std::vector<std::string>{"mno", "pqr"});
  CHECK(decode_rows(*data, held_out.get("targets")) == std::vector<std::string>{"nop", "qrs"});
  at::Generator generator = at::detail::createCPUGenerator(0);
  const auto targets = decode_rows(*data, data->sample(200, generator).get("targets"));
  CHECK(std::ranges::min(targets) == "bcd");
  CHECK(std::ranges::max(targets) == "jkl");
}

TEST_CASE("stored rows are sampled and held out, from either format") {
  const TempDir dir;
  const at::Tensor ids = at::arange(20);
  save(TensorDict({{"id", ids}, {{"next", "twice"}, ids * 2}, {"other", at::zeros({3})}}, {}),
       dir / "rows.safetensors");
  save(TensorDict({{"id", ids.view({4, 5})}, {{"next", "twice"}, ids.view({4, 5}) * 2}}, {4, 5}), dir / "rows");
  for (const char* yaml : {"{path: rows.safetensors, keys: [id, next]}", "{path: rows}"}) {
    const auto data = make_stored_data({parse_config(yaml, dir / "c.yaml")});
    at::Generator generator = at::detail::createCPUGenerator(0);
    const TensorDict batch = data->sample(500, generator);
    CHECK(batch.get("id").max().item<int64_t>() == 17);
    CHECK(batch.get({"next", "twice"}).equal(batch.get("id") * 2));
    CHECK(data->validation(0, data->validation_size()).get("id").equal(at::arange(18, 20)));
  }
  CHECK_ERROR(IoError, "data.keys", make_stored_data({parse_config("{path: rows.safetensors}", dir / "c.yaml")}));
}

}  // namespace tensordict::data_sources_test
