version: v2
modules:
  - path: proto
  - path: build/release/proto/imports # Google's, which the build copies there.
lint:
  use:
    - STANDARD
    - COMMENTS
  except:
    - SERVICE_SUFFIX # The service is meshplan.v1.Planner.
  ignore_only: # Estimate and StartPlan take the request of Plan.
    RPC_REQUEST_RESPONSE_UNIQUE: [proto/meshplan/v1/planner.proto]
    RPC_REQUEST_STANDARD_NAME: [proto/meshplan/v1/planner.proto]
    RPC_RESPONSE_STANDARD_NAME: [proto/meshplan/v1/planner.proto]
