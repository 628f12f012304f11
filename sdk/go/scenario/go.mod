module scenario

go 1.19

require firesteel v0.0.0

replace firesteel => ../
