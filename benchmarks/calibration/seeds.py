"""The seeds of the rows in the calibration tables."""

import zlib

# The seeds that produced these rows of docs/calibration.md. Before you edit the label of a row,
# add its seed here, so that its command continues to reproduce the published rates.
_FIXED_SEEDS = {
    "With low-frequency noise of equal size added": 3_490_459_426,
    "White noise": 2_198_790_816,
    "Power: low-frequency noise": 3_092_266_909,
    "Windows: line noise": 395_321_136,
    "Windows: line noise, coupled in one": 3_892_668_006,
    "Granger: 1,000 samples, no line noise": 1_271_831_451,
    "Granger: weak line noise": 495_796_796,
    "Granger: strong drifting line noise with aliased harmonics": 3_415_182_939,
    "Granger: line noise in one channel of each region": 1_203_975_541,
    "Granger: line noise in 200 samples": 3_899_152_421,
    "Granger: line noise in 40 trials of 50, shared noise": 4_157_519_733,
    "AR(0.5), with simultaneous spikes": 424_431_860,
    "AR(0.5), with shared amplitude modulation": 1_872_054_679,
    "AR(0.9), 15% of rows dropped": 2_713_680_638,
    "Mode 2 after a real mode 1": 4_044_528_608,
    "Kernel: Independent noise, n = 100": 1_741_279_143,
    "Kernel: one of 10 confounds drives the noise": 2_638_047_701,
    "Kernel: one confound drives the noise, within groups of 2": 314_910_066,
    "Kernel, power: a quadratic association, n = 100": 1_890_451_281,
    "Unrelated, shared missingness": 1_431_495_003,
    "Two of three views related": 3_969_290_553,
    "Two of three views related, 20 confounds": 653_781_943,
    "Two of three views related, unequal sites": 704_670_301,
    "Two of three views related, families": 3_347_834_701,
    "Two related wide views": 2_220_579_723,
    "Two views related only to the third": 851_607_826,
    "Star connections, with only the outer views related": 3_040_116_583,
    "Chain connections, with only unconnected pairs related": 119_866_122,
    "Random reference": 1_893_238_344,
    "Random reference, related views, sites": 1_196_061_419,
    "Supervised local, random labels, sites": 3_253_149_875,
    "`shrinkage=0`, 5 confounds": 3_074_987_756,
}


def derive_seed(label, hash_input=None):
    """Return the fixed seed of the row `label`, or else the CRC-32 of `hash_input` or `label`."""
    return _FIXED_SEEDS.get(label, zlib.crc32((hash_input or label).encode()))
