module serval/tests/gobpeer

go 1.23.0

require github.com/golang/snappy v1.0.0

require (
	golang.org/x/net v0.43.0
	golang.org/x/text v0.28.0 // indirect
)
