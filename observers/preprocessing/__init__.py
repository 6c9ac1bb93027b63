"""Convert scanner images to co-registered, skull-stripped volumes on a twin's grid."""
