module firesteel

go 1.19
