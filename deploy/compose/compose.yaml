# One server with PostgreSQL. It needs POSTGRES_PASSWORD, and tls.crt, tls.key and tokens in secrets/.
name: meshplan

services:
  server:
    image: meshplan:0.1.0
    build: {context: ../.., dockerfile: deploy/image/Containerfile.cpu}
    pull_policy: build
    command:
      - meshplan-server
      - --listen=0.0.0.0:50051
      - --health_listen=127.0.0.1:50061
      - --store=postgresql://meshplan@postgresql/meshplan
      - --tls_cert=/etc/meshplan/tls.crt
      - --tls_key=/etc/meshplan/tls.key
      - --tokens=/etc/meshplan/tokens
    environment:
      PGPASSWORD: ${POSTGRES_PASSWORD:?}
    ports: ["${MESHPLAN_PUBLISH:-127.0.0.1:50051}:50051"]
    # The folder, since a mounted file would not show that an editor has replaced it.
    volumes: ["${MESHPLAN_SECRETS:-./secrets}:/etc/meshplan:ro"]
    tmpfs: [/tmp]
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    healthcheck:
      # The image has no other gRPC client. The two bytes are the message for SERVING.
      test:
        - CMD
        - python
        - -c
        - |
          import grpc
          channel = grpc.insecure_channel("127.0.0.1:50061", [("grpc.enable_http_proxy", 0)])
          assert channel.unary_unary("/grpc.health.v1.Health/Check")(b"", 5) == b"\x08\x01"
      interval: 10s
      start_period: 3m
    depends_on:
      postgresql: {condition: service_healthy}
    stop_grace_period: 40s # Jobs get 25 s.
    restart: unless-stopped

  postgresql:
    image: postgres:18
    environment:
      POSTGRES_USER: meshplan
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?}
    volumes: ["database:/var/lib/postgresql"]
    healthcheck:
      # By TCP, since the image first runs a server on a socket alone, to set itself up.
      test: [CMD, pg_isready, --host=127.0.0.1, --username=meshplan]
      interval: 5s
      start_period: 1m
    restart: unless-stopped

volumes:
  database:
