/* The encoder of an int8 perceptron. Products and their sums are integers, and each float
 * operation between them is one that the ONNX graph has too. */
#include "tw_private.h"

/* Weights lie layer by layer, and within a layer output by output. */
$data

static TW_ROM struct {
  uint16_t inputs, outputs;
  float step; /* With `zero`, the grid that the layer's inputs are rounded to. */
  uint8_t zero;
  bool has_relu;
} layers[LAYERS] = {
$layers
};

/* Returns how many steps from zero a value is on a layer's grid. Halves go to the even one. */
static int16_t on_grid(float value, unsigned layer) {
  const float rounder = 0x1.8p23f;
  int32_t least = -(int32_t)layers[layer].zero, most = least + 255;
  float steps = value / layers[layer].step;
  if (tw_bits(steps) << 1 >= tw_bits(256) << 1) return (int16_t)(steps < 0 ? least : most);
  int32_t whole = (int32_t)tw_bits(steps + rounder) - (int32_t)tw_bits(rounder);
  return (int16_t)(whole < least ? least : whole > most ? most : whole);
}

static tw_code sent(float output) {
#if USES_OUTPUT_CODES
  size_t low = 0, high = sizeof edges / sizeof *edges;
  while (low < high) {
    size_t middle = (low + high) / 2;
    if (edges[middle] < output) low = middle + 1;
    else high = middle;
  }
  return (tw_code)low;
#else
  return tw_bits(output > LARGEST ? LARGEST : output < -LARGEST ? -LARGEST : output);
#endif
}

void tw_encode(const tw_real *features, tw_code *codes) {
  int16_t values[2][WIDEST];
  size_t weight = 0, unit = 0;
  bool is_silent = true;
  for (unsigned index = 0; index < TW_FEATURES; index++) {
    is_silent = is_silent && TW_MISSING(features[index]);
  }
  if (is_silent) {
    memset(codes, 0, TW_WIDTH * sizeof *codes);
    codes[0] = SILENCE;
    return;
  }
  for (unsigned input = 0; input < layers[0].inputs; input++) {
    values[0][input] = on_grid(tw_scaled_input(features, input), 0);
  }
  for (unsigned layer = 0; layer < LAYERS; layer++) {
    const int16_t *inputs = values[layer % 2];
    for (unsigned output = 0; output < layers[layer].outputs; output++, unit++) {
      int32_t sum = biases[unit];
      for (unsigned input = 0; input < layers[layer].inputs; input++) {
        sum += (int32_t)inputs[input] * weights[weight++];
      }
      float value = sum <= 0 && layers[layer].has_relu ? 0 : (float)sum * scales[unit];
      if (layer + 1 == LAYERS) codes[output] = sent(value);
      else values[!(layer % 2)][output] = tw_bits(value) ? on_grid(value, layer + 1) : 0;
    }
  }
}
