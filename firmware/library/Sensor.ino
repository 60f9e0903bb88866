// Device "$node" of the pipeline "$pipeline".
//
// So that it builds on any board, its link is the serial port, with one message a line in
#if USES_LORAWAN
// hexadecimal, its port first. Put your own sensors in readSensors(), and your LoRaWAN stack in
// publish() and receive(). Readings are set aside until you call tw_set_time().
#else
// hexadecimal. Put your own sensors in readSensors(), and your MQTT client in publish() and
// receive(). The library's README shows those two for a common client.
#endif
#include <thinwire.h>

static tw_device device;
static uint8_t outbox[TW_LEAST_OUTBOX_BYTES]; // Make it as large as the board allows.
static uint32_t nextReadingMs;

static void readSensors(float *values) {
  // thinwire_model.h names the channels. NAN is no reading.
  for (int channel = 0; channel < TW_CHANNELS; channel++) values[channel] = analogRead(A0);
}

static void publish(const uint8_t *message, int size) {
  for (int at = 0; at < size; at++) {
    Serial.print(message[at] >> 4, HEX);
    Serial.print(message[at] & 15, HEX);
  }
  Serial.println();
}

static void receive() {
  static uint8_t receipt[64];
  static size_t digits;
  while (Serial.available()) {
    int letter = Serial.read();
    if (letter == '\n') {
#if USES_LORAWAN
      if (digits > 1) tw_downlink(&device, millis(), receipt[0], receipt + 1, digits / 2 - 1);
#else
      tw_receipt(&device, millis(), receipt, digits / 2);
#endif
      digits = 0;
    } else if (isHexadecimalDigit(letter) && digits < 2 * sizeof receipt) {
      receipt[digits / 2] = receipt[digits / 2] << 4 | ((letter & 15) + (letter > '9' ? 9 : 0));
      digits++;
    }
  }
}

void setup() {
  Serial.begin(115200);
  tw_storage storage = tw_memory(outbox, sizeof outbox);
  tw_begin(&device, &storage);
#if USES_MQTT
  // The time will come from receipts. With a clock, call tw_set_time() instead.
#endif
  nextReadingMs = millis();
}

void loop() {
  if ((int32_t)(millis() - nextReadingMs) >= 0) {
    float values[TW_CHANNELS];
    readSensors(values);
    tw_read(&device, millis(), values);
    nextReadingMs += TW_STEP_MS;
  }
  receive();
#if USES_LORAWAN
  uint8_t message[1 + 51]; // Ask your stack what fits now, and whether it may send.
  int size = tw_uplink(&device, millis(), message, message + 1, sizeof message - 1);
  if (size > 0) publish(message, 1 + size);
#else
  uint8_t message[TW_FRAME_BYTES];
  int size;
  while ((size = tw_frame(&device, millis(), message, sizeof message)) > 0) publish(message, size);
#endif
}
