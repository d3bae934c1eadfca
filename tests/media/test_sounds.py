"""Sounds in any common format, at any rate and with any channels, come out as the same waves."""

import itertools
import struct

import numpy as np
import pytest

from riffle import DataError
from tests.media.data import decoded, first_batch, sound_file, tone, write_table

SPEECH = {"audio": {"rate": 16_000}}
KINDS = [
    *(("WAV", subtype, 44_100, 2) for subtype in ("PCM_U8", "PCM_16", "PCM_24", "PCM_32", "FLOAT", "DOUBLE")),
    ("WAV", "ULAW", 8000, 1),
    ("WAV", "PCM_16", 16_000, 1),
    ("WAVEX", "PCM_16", 48_000, 6),
    ("AIFF", "PCM_16", 12_000, 1),
    ("FLAC", "PCM_24", 96_000, 2),
    ("FLAC", "PCM_16", 22_050, 1),
    ("MP3", None, 44_100, 2),
    ("MP3", None, 24_000, 1),
    ("OGG", "VORBIS", 32_000, 2),
    ("OGG", "OPUS", 48_000, 1),
]


def distance(found, expected):
    """Without the ends, where filters and codecs ring."""
    return np.abs(found - expected)[400:-400].max()


def test_every_format_rate_and_number_of_channels_gives_the_same_wave(tmp_path):
    files = [sound_file(np.tile(tone(440, rate)[:, None], count), rate, *kind) for *kind, rate, count in KINDS]
    for kind, wave in zip(KINDS, decoded(tmp_path, files, SPEECH), strict=True):
        assert (wave.shape, wave.dtype) == ((8000,), np.float32), kind
        assert distance(wave, tone(440, 16_000)) < (0.001 if kind[1] == "PCM_16" else 0.06), kind


def test_what_the_new_rate_cannot_hold_is_filtered_out_also_in_a_long_file(tmp_path):
    [wave] = decoded(tmp_path, [sound_file(tone(300, 48_000, 25) + 0.8 * tone(11_000, 48_000, 25), 48_000)], SPEECH)
    assert distance(wave, tone(300, 16_000, 25)) < 0.001


def test_channels_are_kept_if_there_are_as_many_as_asked_and_else_averaged(tmp_path):
    left, right = tone(440, 16_000), tone(700, 16_000)
    layouts = [np.c_[left, right], left, np.c_[left, right, 0 * left]]
    files = [{"bytes": sound_file(each, 16_000), "path": "a.wav"} for each in layouts]  # as the hub stores them
    stereo = decoded(tmp_path, files, {"audio": {"rate": 16_000, "channels": 2}})
    expected = [layouts[0], np.c_[left, left], np.c_[left + right, left + right] / 3]
    assert all(each.shape == (8000, 2) for each in stereo) and max(map(distance, stereo, expected)) < 0.001
    assert distance(decoded(tmp_path, files, SPEECH)[0], (left + right) / 2) < 0.001


def test_a_wav_file_written_to_a_pipe_is_read_whole(tmp_path):
    file = sound_file(tone(440, 16_000), 16_000)
    piped = [file[:4] + size + file[8:40] + size + file[44:] for size in (b"\xff\xff\xff\xff", b"\0\xf0\xff\x7f")]
    assert [len(wave) for wave in decoded(tmp_path, piped, SPEECH)] == [8000, 8000]


def test_a_manifest_that_names_parts_of_files_gets_a_warning(tmp_path, caplog):
    table = write_table(tmp_path / "a.parquet", x=[sound_file(tone(440, 8000), 8000)], offset=[0.1], duration=[0.2])
    first_batch({"path": table, "columns": ["x", {"start": "offset"}, "duration"]}, decode={"x": SPEECH})
    assert not caplog.messages
    first_batch(table, decode={"x": SPEECH})
    assert "gives each file of 'x' whole" in caplog.text


def flac_that_states(frames):
    file = bytearray(sound_file(tone(440, 8000), 8000, "FLAC"))
    file[22:26] = struct.pack(">I", frames)
    return bytes(file)


def test_flac_and_mp3_files_that_state_no_length_are_read_whole(tmp_path):
    noise, files = np.random.default_rng(0).uniform(-0.5, 0.5, 44_100), [flac_that_states(0)]
    tag = b"ID3\3\0\0\0\0\x40\0" + bytes(8192)
    for mode, wave in itertools.product(["CONSTANT", "VARIABLE"], [np.r_[noise, 0 * noise], np.r_[0 * noise, noise]]):
        file = sound_file(wave, 44_100, "MP3", bitrate_mode=mode, compression_level=0.5)
        bare = file[file.index(b"\xff\xfb", 40) :]  # without its first frame, which has the length
        files += [bare, tag + bare + b"TAG" + bytes(125)]
    lengths = [len(wave) for wave in decoded(tmp_path, files, SPEECH)]
    assert lengths[0] == 8000 and all(32_000 <= length < 33_000 for length in lengths[1:])  # the encoder's delay stays


def cut_short(format):
    file = sound_file(np.random.default_rng(0).uniform(-0.5, 0.5, 60_000), 16_000, format)
    return file[: len(file) * 2 // 3]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (flac_that_states(8000 * 3601), "its header states 3,601 seconds, over the limit of 3,600"),
        *((cut_short(format), "cut short") for format in ("WAV", "AIFF", "MP3", "OGG")),
        (cut_short("FLAC"), ""),
        (sound_file(np.empty(0), 8000), "it holds no frames"),
        (sound_file(np.array([0, np.nan]), 16_000, "WAV", "FLOAT"), "not finite"),
        (b"<html>Not found</html>", "Format not recognised"),
        (b"", "it is empty"),
    ],
    ids=["long", "WAV", "AIFF", "MP3", "Ogg", "FLAC", "no frames", "NaN", "HTML", "empty"],
)
def test_a_sound_that_cannot_be_decoded_is_named_with_the_cause(tmp_path, content, cause):
    files = [{"bytes": sound_file(tone(440, 8000), 8000), "path": "a.wav"}, {"bytes": content, "path": "b.wav"}]
    with pytest.raises(DataError, match=rf"row 1 of .*rows.parquet.*'b.wav'.*cannot be decoded as sound: .*{cause}"):
        decoded(tmp_path, files, SPEECH)
