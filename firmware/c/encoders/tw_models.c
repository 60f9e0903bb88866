/* The encoder of several models of different families: the columns of each in turn. */
#include "tw_private.h"

typedef void encoder(const tw_real *features, tw_code *codes);
encoder $names;

/* The features of each model in turn. */
$data

static TW_ROM struct {
  encoder *encode;
  uint16_t first_column, features;
} models[] = {
$models
};

void tw_encode(const tw_real *features, tw_code *codes) {
  tw_real own[TW_FEATURES];
  size_t next = 0;
  for (unsigned model = 0; model < sizeof models / sizeof *models; model++) {
    for (unsigned index = 0; index < models[model].features; index++) {
      own[index] = features[taken[next++]];
    }
    models[model].encode(own, codes + models[model].first_column);
  }
}
