#include <tensordict/core/support/message.h>
#include <tensordict/models/rl/gif.h>

#ifdef TENSORDICT_HAS_GIF
#include <gif_lib.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <utility>
#include <vector>

// giflib exports this, and declares it in a header that it does not install.
extern "C" int GifQuantizeBuffer(unsigned int width, unsigned int height, int* colours, const GifByteType* red,
                                 const GifByteType* green, const GifByteType* blue, GifByteType* indices,
                                 GifColorType* palette);
#endif

namespace tensordict::rl::internal {

#ifdef TENSORDICT_HAS_GIF

namespace {

constexpr int kGifColours = 256;
constexpr int kLargestGifNumber = 65535;
using Palette = std::array<GifColorType, kGifColours>;

/// giflib looks at five bits of each channel, which makes white grey. So each colour becomes the mean of its pixels.
Palette mean_colours(const GifByteType* planes, const std::vector<GifByteType>& indices) {
  std::array<std::array<std::size_t, 4>, kGifColours> sums{};
  for (std::size_t i = 0; i < indices.size(); ++i) {
    for (std::size_t channel = 0; channel < 3; ++channel)
      sums[indices[i]][channel] += planes[channel * indices.size() + i];
    ++sums[indices[i]][3];
  }
  Palette palette{};
  std::ranges::transform(sums, palette.begin(), [](const auto& sum) {
    const auto mean = [&](int channel) {
      return static_cast<GifByteType>((sum[channel] + sum[3] / 2) / std::max<std::size_t>(sum[3], 1));
    };
    return GifColorType{mean(0), mean(1), mean(2)};
  });
  return palette;
}

int append_gif_bytes(GifFileType* gif, const GifByteType* bytes, int count) {
  static_cast<std::string*>(gif->UserData)->append(reinterpret_cast<const char*>(bytes), count);
  return count;
}

}  // namespace

GifWriter::GifWriter(const std::filesystem::path& path, double pictures_per_second)
    : scratch_(path, detail::Scratch::Sort::File),
      file_(scratch_.path(), path),
      seconds_each_(1 / pictures_per_second) {
  if (!(pictures_per_second > 0)) {
    detail::fail<ConfigError>("a video needs more than 0 pictures a second, got ", pictures_per_second);
  }
  // Browsers show a picture for a tenth of a second if it asks for less than a fiftieth.
  seconds_each_ = std::clamp(seconds_each_, 0.02, 600.0);
  gif_ = EGifOpen(&bytes_, append_gif_bytes, nullptr);
  if (gif_ == nullptr) throw std::bad_alloc();
}

GifWriter::~GifWriter() {
  if (gif_ != nullptr) EGifCloseFile(gif_, nullptr);
}

void GifWriter::check(int status) {
  if (status == GIF_OK) return;
  const char* const reason = gif_ != nullptr ? GifErrorString(gif_->Error) : nullptr;
  detail::fail<IoError>("cannot write ", scratch_.target().string(), ": ",
                        reason != nullptr ? reason : "giflib failed");
}

void GifWriter::flush() {
  file_.write(bytes_);
  bytes_.clear();
}

void GifWriter::begin(int width, int height) {
  constexpr std::string_view kLooping = "NETSCAPE2.0";
  constexpr std::array<GifByteType, 3> kForEver{1, 0, 0};
  EGifSetGifVersion(gif_, true);
  check(EGifPutScreenDesc(gif_, width, height, 8, 0, nullptr));
  check(EGifPutExtensionLeader(gif_, APPLICATION_EXT_FUNC_CODE));
  check(EGifPutExtensionBlock(gif_, kLooping.size(), kLooping.data()));
  check(EGifPutExtensionBlock(gif_, kForEver.size(), kForEver.data()));
  check(EGifPutExtensionTrailer(gif_));
}

void GifWriter::add(const at::Tensor& picture) {
  if (!picture.defined()) detail::fail<TypeError>("render: it gave no picture");
  if (picture.scalar_type() != at::kByte || picture.dim() != 3 || picture.size(2) != 3 || picture.numel() == 0 ||
      std::max(picture.size(0), picture.size(1)) > kLargestGifNumber) {
    detail::fail<ShapeError>("render: expected uint8 of the shape [height, width, 3] with sides from 1 to ",
                             kLargestGifNumber, ", got ", picture.scalar_type(), " of the shape ", picture.sizes());
  }
  const auto height = static_cast<int>(picture.size(0));
  const auto width = static_cast<int>(picture.size(1));
  if (pictures_ == 0) begin(width, height);
  if (width != gif_->SWidth || height != gif_->SHeight) {
    detail::fail<ShapeError>("render: the first picture had the shape [", gif_->SHeight, ", ", gif_->SWidth,
                             ", 3], and this one has ", picture.sizes());
  }

  const at::Tensor planes = picture.cpu().permute({2, 0, 1}).contiguous();
  const auto* const red = planes.const_data_ptr<GifByteType>();
  std::vector<GifByteType> indices(picture.numel() / 3);
  Palette palette{};
  int colours = kGifColours;
  check(GifQuantizeBuffer(width, height, &colours, red, red + indices.size(), red + 2 * indices.size(), indices.data(),
                          palette.data()));
  palette = mean_colours(red, indices);

  // Delays are whole hundredths of a second, and their errors must not add up.
  const auto hundredths = [&](int64_t count) { return std::llround(100 * seconds_each_ * static_cast<double>(count)); };
  const GraphicsControlBlock control{.DisposalMode = DISPOSE_DO_NOT,
                                     .UserInputFlag = false,
                                     .DelayTime = static_cast<int>(hundredths(pictures_ + 1) - hundredths(pictures_)),
                                     .TransparentColor = NO_TRANSPARENT_COLOR};
  std::array<GifByteType, 4> extension{};
  EGifGCBToExtension(&control, extension.data());
  check(EGifPutExtension(gif_, GRAPHICS_EXT_FUNC_CODE, extension.size(), extension.data()));
  const ColorMapObject map{.ColorCount = kGifColours, .BitsPerPixel = 8, .SortFlag = false, .Colors = palette.data()};
  check(EGifPutImageDesc(gif_, 0, 0, width, height, false, &map));
  for (int64_t row = 0; row < height; ++row) check(EGifPutLine(gif_, indices.data() + row * width, width));
  ++pictures_;
  flush();
}

void GifWriter::finish() {
  check(EGifCloseFile(std::exchange(gif_, nullptr), nullptr));
  flush();
  file_.finish();
}

#else

GifWriter::GifWriter(const std::filesystem::path& path, double /*pictures_per_second*/)
    : scratch_(path, detail::Scratch::Sort::File), file_(scratch_.path(), path), seconds_each_(0) {
  detail::fail<ConfigError>("cannot write ", path.string(),
                            ": this build has no giflib; install version 6 and rebuild");
}
GifWriter::~GifWriter() = default;
void GifWriter::add(const at::Tensor& /*picture*/) {}
void GifWriter::finish() {}

#endif

}  // namespace tensordict::rl::internal
