//! Written by `scripts/math_coefficients.py`: change the script, not this file.
//!
//! Polynomials list their constant term first. Each error is the largest that the polynomial,
//! with its coefficients as rounded here, adds to the function, relative to the function's value.

/// ln(2) as a sum, in parts of [53, 53] bits.
pub const LN_2: [f64; 2] = [
    f64::from_bits(0x3fe6_2e42_fefa_39ef), // 0.6931471805599453
    f64::from_bits(0x3c7a_bc9e_3b39_803f), // 2.3190468138462996e-17
];

/// `exp(x) = 1 + x + x^2 P(x)`, with error 2^-57.9.
pub const EXP: [f64; 10] = [
    f64::from_bits(0x3fe0_0000_0000_000a), // 0.5000000000000011
    f64::from_bits(0x3fc5_5555_5555_5502), // 0.16666666666666435
    f64::from_bits(0x3fa5_5555_5555_06b9), // 0.041666666666527026
    f64::from_bits(0x3f81_1111_1112_5c6c), // 0.008333333333480485
    f64::from_bits(0x3f56_c16c_1847_7ea9), // 0.0013888888944321531
    f64::from_bits(0x3f2a_01a0_134a_582a), // 0.00019841269535864184
    f64::from_bits(0x3efa_0199_95c4_d9a1), // 2.4801492473269818e-05
    f64::from_bits(0x3ec7_1df0_ee34_21b9), // 2.7557560869954015e-06
    f64::from_bits(0x3e92_8adf_f695_d0bd), // 2.7630448203660793e-07
    f64::from_bits(0x3e5a_da23_9273_2a32), // 2.5007971829463937e-08
];

/// `exp(x) - 1 = x + x^2 P(x)`, with error 2^-61.6.
pub const EXP_MINUS_ONE: [f64; 11] = [
    f64::from_bits(0x3fe0_0000_0000_0000), // 0.5
    f64::from_bits(0x3fc5_5555_5555_5559), // 0.16666666666666677
    f64::from_bits(0x3fa5_5555_5555_5550), // 0.04166666666666663
    f64::from_bits(0x3f81_1111_1110_f65c), // 0.008333333333321473
    f64::from_bits(0x3f56_c16c_16c1_94d3), // 0.0013888888888911502
    f64::from_bits(0x3f2a_01a0_1aff_edf3), // 0.00019841269886443323
    f64::from_bits(0x3efa_01a0_1951_d4eb), // 2.4801587262553262e-05
    f64::from_bits(0x3ec7_1ddf_81e4_c950), // 2.7557243945871106e-06
    f64::from_bits(0x3e92_7e50_4392_1ec2), // 2.755733166733004e-07
    f64::from_bits(0x3e5a_f5f0_df30_65ac), // 2.5109114742352744e-08
    f64::from_bits(0x3e21_f310_2f9d_6330), // 2.089592829426742e-09
];

/// ln(2) as a sum, in parts of [42, 53] bits.
pub const LN_2_SHORT: [f64; 2] = [
    f64::from_bits(0x3fe6_2e42_fefa_3800), // 0.6931471805598903
    f64::from_bits(0x3d2e_f357_93c7_6730), // 5.497923018708371e-14
];

/// log10(2) as a sum, in parts of [42, 53] bits.
pub const LOG10_2_SHORT: [f64; 2] = [
    f64::from_bits(0x3fd3_4413_509f_7800), // 0.30102999566395283
    f64::from_bits(0x3d1f_ef31_1f12_b358), // 2.8363394551044964e-14
];

/// log2(e) as a sum, in parts of [53, 53] bits.
pub const LOG2_E: [f64; 2] = [
    f64::from_bits(0x3ff7_1547_652b_82fe), // 1.4426950408889634
    f64::from_bits(0x3c77_77d0_ffda_0d24), // 2.0355273740931033e-17
];

/// log10(e) as a sum, in parts of [53, 53] bits.
pub const LOG10_E: [f64; 2] = [
    f64::from_bits(0x3fdb_cb7b_1526_e50e), // 0.4342944819032518
    f64::from_bits(0x3c69_5355_baaa_fad3), // 1.098319650216765e-17
];

/// 2/3 as a sum, in parts of [53, 53] bits.
pub const TWO_THIRDS: [f64; 2] = [
    f64::from_bits(0x3fe5_5555_5555_5555), // 0.6666666666666666
    f64::from_bits(0x3c85_5555_5555_5555), // 3.700743415417188e-17
];

/// `2 atanh(s) = 2s + s^3 P(s^2)`, with error 2^-59.5.
pub const LOG: [f64; 7] = [
    f64::from_bits(0x3fe5_5555_5555_5592), // 0.6666666666666734
    f64::from_bits(0x3fd9_9999_9997_ff44), // 0.3999999999941688
    f64::from_bits(0x3fd2_4924_941d_e41d), // 0.28571428741958177
    f64::from_bits(0x3fcc_71c5_216d_bc6d), // 0.22222198612459768
    f64::from_bits(0x3fc7_4663_c726_edba), // 0.18183562492582245
    f64::from_bits(0x3fc3_9a1f_37b7_0daf), // 0.15314092846356916
    f64::from_bits(0x3fc2_f036_2db7_e730), // 0.14795567734091142
];

/// `2 atanh(s) = 2s + 2/3 s^3 + s^5 P(s^2)`, with error 2^-73.5.
pub const LOG_PRECISE: [f64; 8] = [
    f64::from_bits(0x3fd9_9999_9999_9996), // 0.3999999999999998
    f64::from_bits(0x3fd2_4924_9249_2f4c), // 0.28571428571443813
    f64::from_bits(0x3fcc_71c7_1c59_767a), // 0.22222222217799353
    f64::from_bits(0x3fc7_45d1_828e_2f16), // 0.18181818842673952
    f64::from_bits(0x3fc3_b136_4e8e_58fe), // 0.15384558521026998
    f64::from_bits(0x3fc1_1206_a7ce_1bac), // 0.13336260980233072
    f64::from_bits(0x3fbd_e3e2_900c_acd5), // 0.11675849930604738
    f64::from_bits(0x3fbe_abff_ffd5_1060), // 0.1198120116796999
];

/// pi/2 as a sum, in parts of [53, 53, 53] bits.
pub const HALF_PI: [f64; 3] = [
    f64::from_bits(0x3ff9_21fb_5444_2d18), // 1.5707963267948966
    f64::from_bits(0x3c91_a626_3314_5c07), // 6.123233995736766e-17
    f64::from_bits(0xb91f_1976_b7ed_8fbc), // -1.4973849048591698e-33
];

/// The digits of 2/pi after the point, in base 2^52.
pub const TWO_OVER_PI_CHUNKS: [f64; 23] = [
    f64::from_bits(0x4324_5f30_6dc9_c882), // 2867080569611329.0
    f64::from_bits(0x4314_a7f0_9d5f_47d4), // 1453537852117493.0
    f64::from_bits(0x430a_6ee0_6db1_4ac8), // 930032448317785.0
    f64::from_bits(0x4322_7887_2083_fca2), // 2599535671115345.0
    f64::from_bits(0x4318_eaf7_aef1_586c), // 1753437238482459.0
    f64::from_bits(0x431c_91b8_e909_3748), // 2010380679400914.0
    f64::from_bits(0x432c_00c9_25dd_413a), // 3941081635791005.0
    f64::from_bits(0x42f9_21cf_e1de_b1c0), // 442128196823836.0
    f64::from_bits(0x4326_2534_e7dd_1046), // 3116679323093027.0
    f64::from_bits(0x4317_d4ba_ed12_13a4), // 1676955942683881.0
    f64::from_bits(0x4323_8e04_d68b_efc8), // 2752087994005476.0
    f64::from_bits(0x42f3_991d_6398_3530), // 344773503845203.0
    f64::from_bits(0x430c_fa4e_422f_c5d8), // 1019564171589819.0
    f64::from_bits(0x432b_f250_763f_f12e), // 3933125883197591.0
    f64::from_bits(0x432f_fbc0_b301_fde4), // 4501264666787570.0
    f64::from_bits(0x432e_2316_b414_da3e), // 4241414859418911.0
    f64::from_bits(0x431b_4d9f_b3c9_f2c0), // 1921293170670768.0
    f64::from_bits(0x4323_6e9e_8c7e_cd3c), // 2734825899255454.0
    f64::from_bits(0x4317_fa8b_5d49_eeb0), // 1687350234217388.0
    f64::from_bits(0x431f_af97_c5ec_f41c), // 2229697668398343.0
    f64::from_bits(0x430c_fbc5_2949_7530), // 1019765445963430.0
    f64::from_bits(0x4327_f6bf_623f_1aba), // 3372613155917149.0
    f64::from_bits(0x42e0_ac06_608d_f8e0), // 146648219283399.0
];

/// `sin(x) = x + x^3 P(x^2)`, with error 2^-57.9.
pub const SIN: [f64; 6] = [
    f64::from_bits(0xbfc5_5555_5555_5548), // -0.1666666666666663
    f64::from_bits(0x3f81_1111_1110_f746), // 0.008333333333321879
    f64::from_bits(0xbf2a_01a0_19be_d904), // -0.00019841269829407742
    f64::from_bits(0x3ec7_1de3_55a0_a37b), // 2.75573135601444e-06
    f64::from_bits(0xbe5a_e5e4_ff17_39e6), // -2.5050738322081446e-08
    f64::from_bits(0x3de5_d8cc_300b_f02d), // 1.5895686852142735e-10
];

/// `cos(x) = 1 - x^2/2 + x^4 P(x^2)`, with error 2^-63.9.
pub const COS: [f64; 6] = [
    f64::from_bits(0x3fa5_5555_5555_554b), // 0.041666666666666595
    f64::from_bits(0xbf56_c16c_16c1_5006), // -0.001388888888887331
    f64::from_bits(0x3efa_01a0_19c8_c8b0), // 2.4801587288965962e-05
    f64::from_bits(0xbe92_7e4f_7ef0_50bf), // -2.755731420289572e-07
    f64::from_bits(0x3e21_ee9d_9b22_2e4c), // 2.087570305047685e-09
    f64::from_bits(0xbda8_fa54_1095_7bc5), // -1.1358608947721177e-11
];

/// `asin(x) = x + x^3 P(x^2)`, with error 2^-55.9.
pub const ASIN: [f64; 12] = [
    f64::from_bits(0x3fc5_5555_5555_5390), // 0.16666666666665408
    f64::from_bits(0x3fb3_3333_3336_e808), // 0.07500000000337093
    f64::from_bits(0x3fa6_db6d_b427_abb2), // 0.044642856828282076
    f64::from_bits(0x3f9f_1c72_c38d_287a), // 0.030381959138403115
    f64::from_bits(0x3f96_e89f_4443_6dd3), // 0.022371758023707344
    f64::from_bits(0x3f91_c6be_1660_ed25), // 0.01735970508182762
    f64::from_bits(0x3f8c_6fdc_6ba9_de6e), // 0.013885232959395224
    f64::from_bits(0x3f88_ec2d_b3c0_7fa2), // 0.012169224784940817
    f64::from_bits(0x3f7a_bd07_d3c7_a8d9), // 0.006527929854636316
    f64::from_bits(0x3f93_ff3e_59bf_b2c4), // 0.019528364398797363
    f64::from_bits(0xbf90_9d1f_7b27_a36b), // -0.016224376575255144
    f64::from_bits(0x3fa0_56d0_553b_c598), // 0.03191233673522759
];

/// `atan(x) = x + x^3 P(x^2)`, with error 2^-57.8.
pub const ATAN: [f64; 12] = [
    f64::from_bits(0xbfd5_5555_5555_5516), // -0.3333333333333298
    f64::from_bits(0x3fc9_9999_9999_1141), // 0.1999999999990312
    f64::from_bits(0xbfc2_4924_9215_ddc4), // -0.1428571427638713
    f64::from_bits(0x3fbc_71c7_090e_62a3), // 0.11111110659693195
    f64::from_bits(0xbfb7_45cf_4caf_2d53), // -0.09090896246123252
    f64::from_bits(0x3fb3_b113_dbd0_53d4), // 0.07692073933169691
    f64::from_bits(0xbfb1_0f31_ef2d_4f95), // -0.06663810815126532
    f64::from_bits(0x3fad_fe97_5943_5ccb), // 0.05858300175321459
    f64::from_bits(0xbfaa_3985_b73f_5cce), // -0.051220110529976645
    f64::from_bits(0x3fa5_6f5a_6950_dc7c), // 0.04186518226236388
    f64::from_bits(0xbf9c_17f6_777b_0542), // -0.027435160677446342
    f64::from_bits(0x3f84_b837_1b76_b663), // 0.010116987729669796
];
